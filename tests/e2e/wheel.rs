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
