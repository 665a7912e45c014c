//! The `wheel` kind.

use crate::harness::Project;

fn project(fields: &str) -> Project {
    let project = Project::new(&format!(
        "nodes:\n  w: {{source: ./package, wheel: {{name: My.Bridge-X, version: 1.0-RC1{fields}}}}}"
    ));
    project.write("package/bridge/__init__.py", "def main(): print('hello')\n");
    project
}

fn add_library(project: &Project, name: &str, flags: &str) {
    project.sh(&format!("echo 'int puts(const char *); void f(void) {{ puts(\"\"); }}' | cc -shared -fPIC -xc - -Wl,--no-as-needed {flags} -o package/bridge/{name}"));
}

#[test]
fn a_wheel_follows_the_specification() {
    let project =
        project(", requires: ['six>=1'], requires_python: '>=3', summary: é, scripts: {hello: 'bridge:main'}");
    project
        .write_program("package/bridge/a, \"b\".sh", "x")
        .sh("ln -s __init__.py package/bridge/link.py; head -c 9000000 /dev/urandom > package/bridge/data");
    project.build("");
    assert_eq!(project.names("out/w"), ["my_bridge_x-1.0rc1-py3-none-any.whl"]);
    project.write(
        "../check.py",
        r#"import base64, csv, email, hashlib, sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1]); info = "my_bridge_x-1.0rc1.dist-info/"
rows = list(csv.reader(wheel.read(info + "RECORD").decode().splitlines()))
assert [row[0] for row in rows] == wheel.namelist() and rows[-1] == [info + "RECORD", "", ""]
for name, digest, size in rows[:-1]:
    data = wheel.read(name)
    assert (digest, int(size)) == ("sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("="), len(data))
assert wheel.read("bridge/link.py") == wheel.read("bridge/__init__.py") and wheel.getinfo('bridge/a, "b".sh').external_attr >> 16 == 0o100755
print(wheel.read(info + "METADATA").decode() + wheel.read(info + "WHEEL").decode())"#,
    );
    let expected = "Metadata-Version: 2.1\nName: My.Bridge-X\nVersion: 1.0rc1\nSummary: é\nRequires-Python: >=3\nRequires-Dist: six>=1
Wheel-Version: 1.0\nGenerator: kiln\nRoot-Is-Purelib: true\nTag: py3-none-any";
    assert_eq!(project.sh("python3 -X utf8 ../check.py out/w/*.whl"), expected);
}

#[test]
fn the_bytes_are_the_same_whatever_the_time_zone_umask_and_path() {
    let project = project("");
    add_library(&project, "libx.so", "");
    let result = project.build("").field("w", "result");
    let other = project.second_checkout().with("TZ", "Asia/Tokyo").with("KILN_CACHE_DIR", "@ROOT@/other");
    other.sh("touch -d 2001-01-01 package/bridge/*; chmod -R go-rwx package; umask 077; kiln build");
    assert_eq!(other.build("").field("w", "result"), result);
}

#[test]
fn the_tag_is_true_of_the_binaries() {
    let (project, machine) = (project(""), std::env::consts::ARCH);
    let tag = || (project.build(""), project.names("out/w")[0].replace("my_bridge_x-1.0rc1-", "")).1;
    add_library(&project, "libx.so", "");
    assert_eq!(tag(), format!("py3-none-manylinux_2_17_{machine}.whl"));
    project.sh("echo 'int getrandom(); int f(void) { return getrandom(); }' | cc -shared -fPIC -xc - -o package/bridge/_ext.cpython-311-x86_64-linux-gnu.so");
    assert_eq!(tag(), format!("cp311-cp311-manylinux_2_25_{machine}.whl"));
    add_library(&project, "liby.so", "-Lpackage/bridge -lx");
    project.remove("package/bridge/libx.so");
    assert_eq!(tag(), format!("cp311-cp311-linux_{machine}.whl"));
    project.edit("kiln.yaml", "RC1", "RC1, tag: py3-none-any").fails("").says("the tag py3-none-any is not true");
    project
        .edit("kiln.yaml", "-any", &format!("-manylinux2014_{machine}"))
        .fails("")
        .says("needs a system with glibc 2.25");
}

#[test]
fn a_library_that_points_outside_is_refused() {
    let project = project("");
    add_library(&project, "libx.so", "-Wl,-rpath,/opt/build/lib");
    project.fails("").says("bridge/libx.so looks for a library outside the wheel, at /opt/build/lib");
    project.sh("mv package/bridge/libx.so ..");
    add_library(&project, "liby.so", "-xnone @ROOT@/libx.so");
    project.fails("").says("outside the wheel");
    project.sh("ln -sf @ROOT@/libx.so package/bridge/liby.so");
    project.fails("").says("the link bridge/liby.so points outside");
}

/// Compiles C code into the package, as its only binary.
fn with_binary(fields: &str, name: &str, code: &str, flags: &str) -> Project {
    let project = project(fields);
    project.write("../m.c", code).sh(&format!("cc -shared -fPIC ../m.c {flags} -o package/bridge/{name}"));
    project
}

/// The tag, with `ARCH` for this machine's processor.
#[track_caller]
fn tag_of(project: &Project) -> String {
    project.build("");
    project.names("out/w")[0]
        .replace("my_bridge_x-1.0rc1-", "")
        .replace(std::env::consts::ARCH, "ARCH")
        .replace(".whl", "")
}

fn asking(tag: &str) -> String {
    format!(", tag: {}", tag.replace("ARCH", std::env::consts::ARCH))
}

#[test]
fn the_python_tag_is_never_a_guess() {
    let code = "void *PyType_GetName(void *); void *PyInit_m(void) { return PyType_GetName(0); }";
    let module = |fields: &str, name| with_binary(fields, name, code, "");
    module("", "m.abi3.so").fails("").says("set `requires_python`");
    module(", requires_python: '>=3.9'", "m.abi3.so").fails("").says("uses PyType_GetName, which needs Python 3.11");
    assert_eq!(tag_of(&module(", requires_python: '>=3.11,<4'", "m.abi3.so")), "cp311-abi3-manylinux_2_17_ARCH");
    with_binary(&asking("cp311-abi3-linux_ARCH"), "m.abi3.so", &code.replace("PyType_GetName", "_PyType_Lookup"), "")
        .fails("")
        .says("not in the stable ABI");
    module("", "m.so").fails("").says("bridge/m.so is built for one Python");
    let exact = "m.cpython-311-x86_64-linux-gnu.so";
    for (name, untrue, right) in [
        ("m.so", "py3-none", "cp311-cp311"),
        ("m.abi3.so", "cp38-abi3", "cp312-abi3"),
        ("m.abi3.so", "py3-none", "cp311-cp311"),
        (exact, "cp312-cp312", "cp311-cp311"),
        (exact, "cp311-abi3", "cp311-none"),
        (exact, "cp311.cp312-cp311.cp312", "cp311-cp311"),
    ] {
        module(&asking(&format!("{untrue}-linux_ARCH")), name).fails("").says("is not true");
        assert_eq!(tag_of(&module(&asking(&format!("{right}-linux_ARCH")), name)), format!("{right}-linux_ARCH"));
    }
    let mixed = module("", exact);
    mixed.sh(&format!("cd package/bridge; cp {exact} m.cpython-312-x86_64-linux-gnu.so"));
    assert_eq!(tag_of(&mixed), "cp311.cp312-cp311.cp312-manylinux_2_17_ARCH");
    mixed.sh("cd package/bridge; mv m.cpython-312-x86_64-linux-gnu.so n.cpython-312-x86_64-linux-gnu.so");
    mixed.fails("").says("build all its modules for one Python");
}

#[test]
fn every_symbol_version_counts_for_manylinux() {
    let zlib = with_binary("", "libx.so", "long crc32_z(); long f(void) { return crc32_z(); }", "-lz");
    assert_eq!(tag_of(&zlib), "py3-none-manylinux_2_27_ARCH");
    // Links against a stand-in for a system library, which has one symbol of this version.
    let needing = |fields: &str, library: &str, version: &str| {
        let project = project(fields);
        project.write("../versions", &format!("{version} {{ g; }};")).sh(&format!(
            "echo 'void g(void) {{}}' | cc -shared -nostdlib -xc - -Wl,-soname,{library},--version-script=../versions -o ../lib.so
            echo 'void g(void); void f(void) {{ g(); }}' | cc -shared -nostdlib -fPIC -xc - -xnone ../lib.so -o package/bridge/libx.so"
        ));
        project
    };
    for (library, version, platform) in [
        ("libgcc_s.so.1", "GCC_12.0.0", "manylinux_2_35"),
        ("libatomic.so.1", "LIBATOMIC_1.2", "manylinux_2_24"),
        ("libstdc++.so.6", "CXXABI_FLOAT128", "manylinux_2_24"),
        ("libstdc++.so.6", "GLIBCXX_3.4.34", "linux"),
        ("libc.so.6", "GLIBC_PRIVATE", "linux"),
        ("libother.so", "OTHER_1", "linux"),
    ] {
        assert_eq!(tag_of(&needing("", library, version)), format!("py3-none-{platform}_ARCH"));
        needing(&asking("py3-none-manylinux2014_ARCH"), library, version).fails("").says("is not true");
    }
    for platform in ["manylinux1_ARCH", "musllinux_1_2_ARCH", "macosx_11_0_ARCH", "linux_ARCH.any"] {
        needing(&asking(&format!("py3-none-{platform}")), "libc.so.6", "GLIBC_2.7").fails("").says("is not true");
    }
}

#[test]
fn a_binary_for_another_machine_is_not_for_any() {
    let for_machine = |fields: &str, machine: u8| {
        let project = with_binary(fields, "libx.so", "", "-nostdlib");
        project.sh(&format!("printf '\\x{machine:02x}' | dd of=package/bridge/libx.so bs=1 seek=18 conv=notrunc"));
        project
    };
    let (mips, cuda, riscv) = (8, 190, 243);
    for_machine("", mips).fails("").says("a platform that kiln does not know");
    for_machine(&asking("py3-none-any"), mips).fails("").says("is not true");
    assert_eq!(tag_of(&for_machine(&asking("py3-none-linux_mips64"), mips)), "py3-none-linux_mips64");
    assert_eq!(tag_of(&for_machine("", riscv)), "py3-none-manylinux_2_31_riscv64");
    assert_eq!(tag_of(&for_machine("", cuda)), "py3-none-any");
}
