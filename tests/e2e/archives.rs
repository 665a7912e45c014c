//! The `download` kind.

use crate::harness::Project;
use crate::servers::{Mock, Reply, free_port};
use std::sync::atomic::{AtomicUsize, Ordering};

const PIPELINE: &str = "params: {urls: [], strip: 0, sha256: ''}\nnodes:
  d:
    download: {url: '${{ urls }}', strip: '${{ strip }}', sha256: '${{ sha256 or none }}'}";

fn serve_root(project: &Project) -> Mock {
    let root = project.root.clone();
    Mock::start(move |request| {
        std::fs::read(root.join(request.target.rsplit('/').next().unwrap().split('?').next().unwrap()))
            .map_or(Reply::Status(404), Reply::Body)
    })
}

/// Writes an archive with Python: `add(name, text, mode, link)` adds a member.
fn craft(project: &Project, file: &str, members: &str) {
    let add = if file.ends_with(".zip") {
        "archive = zipfile.ZipFile(path, 'w')
def add(name, text='', mode=0o644, link=None):
    info = zipfile.ZipInfo(name)
    info.create_system, info.external_attr = (0, 0x20) if mode is None else (3, (0o120777 if link else 0o100000 | mode) << 16)
    archive.writestr(info, link or text)"
    } else {
        "archive = tarfile.open(path, 'w')
def add(name, text='', mode=0o644, link=None, hard=False):
    info = tarfile.TarInfo(name)
    info.mode, info.size, info.linkname = mode, len(text), link or ''
    info.type = tarfile.LNKTYPE if hard else tarfile.SYMTYPE if link else tarfile.DIRTYPE if name.endswith('/') else tarfile.REGTYPE
    archive.addfile(info, io.BytesIO(text.encode()))"
    };
    project
        .write(
            "../craft.py",
            &format!("import io, tarfile, zipfile\npath = '@ROOT@/{file}'\n{add}\n{members}\narchive.close()"),
        )
        .sh("python3 ../craft.py");
}

#[test]
fn every_format_gives_the_same_tree() {
    let project = Project::new(PIPELINE);
    project
        .write("../top/é/file", "text")
        .write_program("../top/run", "x")
        .sh("cd ..; mkdir top/empty; ln -s run top/link; tar -cf a.tar ./top");
    project.sh("cd ..; for tool in gzip xz bzip2; do $tool -k a.tar; done; cp a.tar.gz tarball");
    std::fs::write(
        project.path("../a.tar.zst"),
        zstd::encode_all(&std::fs::read(project.path("../a.tar")).unwrap()[..], 1).unwrap(),
    )
    .unwrap();
    craft(
        &project,
        "a.zip",
        "add('top/é/file', 'text'); add('top/run', 'x', 0o755); add('top/empty/'); add('top/link', link='run')",
    );
    let server = serve_root(&project);
    for name in ["a.tar", "a.tar.gz", "a.tar.xz", "a.tar.bz2", "a.tar.zst", "a.zip", "tarball?ref=1"] {
        project.build(&format!("-D urls=http://{}/{name} -D strip=1", server.address));
        assert_eq!(project.tree("out/d"), project.tree("../top"), "{name}");
    }
    project.fails("-D urls=../a.tar -D strip=5").says("lower `strip`");
}

#[test]
fn plain_files_and_packages_stay_whole() {
    let project = Project::new(PIPELINE);
    craft(&project, "a.zip", "add('x')");
    project
        .sh("cd ..; cp a.zip a.whl; echo text > 'a b.txt'; gzip -c 'a b.txt' > data.gz; echo '<html>' > page.tar.gz");
    for (url, name) in [("a.whl", "a.whl"), ("a%20b.txt", "a b.txt"), ("data.gz", "data.gz")] {
        project.build(&format!("-D urls=file://@ROOT@/{url}"));
        assert_eq!(project.names("out/d"), [name]);
    }
    project.fails("-D urls=../page.tar.gz").says("cannot unpack page.tar.gz");
    project.edit("kiln.yaml", "{url:", "{file: kept.zip, url:").build("-D urls=../a.zip");
    assert_eq!(project.names("out/d"), ["kept.zip"]);
}

#[test]
fn odd_modes_unpack_usable_and_can_be_removed() {
    let project = Project::new(PIPELINE);
    craft(&project, "dos.zip", "add('dir\\\\file', 'x', None)");
    project.build("-D urls=../dos.zip");
    assert_eq!(project.sh("stat -c %a out/d/dir out/d/dir/file"), "755\n644");
    craft(
        &project,
        "a.tar",
        "add('d/', mode=0o555); add('d/f', 'old', 0o444); add('d/f', 'x', 0o4555); add('d/g', link='d/f', hard=True)",
    );
    project.build("-D urls=../a.tar");
    assert_eq!(project.sh("stat -c '%a %h' out/d/d/?; cat out/d/d/g"), "755 1\n755 1\nx");
    project.sh("kiln clean -D urls=x; kiln cache gc --max-size 0; test ! -e out/d");
}

#[test]
fn nothing_lands_outside_and_harmless_links_work() {
    let project = Project::new(PIPELINE);
    project.write("../outside/sentinel", "intact");
    let attacks = [
        "add('../../../outside/sentinel', 'x')",
        "add('@ROOT@/outside/sentinel', 'x')",
        "add('link', link='@ROOT@/outside'); add('link/sentinel', 'x')",
        "add('a', link='.'); add('a/b', link='../../../outside'); add('b/sentinel', 'x')",
    ];
    let hard = "add('h', link='../../../outside/sentinel', hard=True)";
    for (file, members) in
        attacks.iter().flat_map(|attack| [("a.tar", *attack), ("a.zip", *attack)]).chain([("a.tar", hard)])
    {
        craft(&project, file, members);
        project.fails(&format!("-D urls=../{file}")).says("would ");
    }
    craft(
        &project,
        "a.tar",
        "add('f', link='@ROOT@/outside/sentinel'); add('f', 'x'); add('lib/up', link='../f'); add('abs', link='/usr'); add('a..b', 'y')",
    );
    project.build("-D urls=../a.tar");
    assert_eq!(
        (project.read("../outside/sentinel"), project.read("out/d/lib/up")),
        ("intact".to_owned(), "x".to_owned())
    );
}

#[test]
fn the_hash_is_verified_and_locked() {
    let project = Project::new(PIPELINE);
    let server = serve_root(&project);
    let url = format!("-D urls=http://{}/file", server.address);
    let hash = project.write("../file", "one").sh("sha256sum ../file | cut -c-64");
    project.fails(&format!("{url} -D sha256={}", "0".repeat(64))).says(&format!("its SHA-256 is {hash}, not 0000"));
    project.build(&url);
    assert!(project.read("kiln.lock").contains(&hash));
    let asked = server.count();
    project.write("../file", "two").remove("out").build(&format!("{url} --offline --locked")).ran("");
    assert_eq!(server.count(), asked);
    project.fails(&format!("{url} --cache-dir ../fresh")).says("run `kiln update`");
    project.kiln(&format!("update d {url}")).exits(0);
    assert_eq!(project.read("out/d/file"), "two");
}

#[test]
fn broken_transfers_are_retried_and_mirrors_tried_in_order() {
    let tries = AtomicUsize::new(0);
    let server = Mock::start(move |request| match request.target.as_str() {
        "/flaky/file" => match tries.fetch_add(1, Ordering::SeqCst) {
            0 => Reply::Status(503),
            1 => Reply::Truncated(b"content".into()),
            _ => Reply::Body(b"content".into()),
        },
        "/wrong/file" => Reply::Body(b"other".into()),
        _ => Reply::Status(404),
    });
    let project = Project::new(PIPELINE);
    let urls = ["gone", "wrong", "flaky"].map(|folder| format!("http://{}/{folder}/file", server.address));
    project.build(&format!(
        "-D urls={} -D sha256={}",
        urls.join(","),
        project.sh("printf content | sha256sum | cut -c-64")
    ));
    assert_eq!((project.read("out/d/file"), server.count()), ("content".to_owned(), 5));
    project
        .fails(&format!("-D urls={},http://127.0.0.1:{}/x", urls[0], free_port()))
        .says("404")
        .says("Connection refused");
}

#[test]
fn proxies_and_netrc_are_used() {
    let proxy = Mock::start(|request| Reply::Body(request.headers.clone().into()));
    let project = Project::new(PIPELINE)
        .with("http_proxy", format!("http://{}", proxy.address))
        .with("https_proxy", "http://127.0.0.1:9");
    project
        .write("../home/.netrc", "machine example.invalid login me password made-up\n")
        .build("-D urls=http://example.invalid/file");
    let seen = project.read("out/d/file");
    assert!(seen.starts_with("GET http://example.invalid/file ") && seen.contains("Basic bWU6bWFkZS11cA=="), "{seen}");
}

#[test]
fn a_stalled_server_does_not_outlast_the_timeout() {
    let server = Mock::start(|_| Reply::Silence);
    Project::new(&format!("{PIPELINE}\n    timeout: 300ms"))
        .fails(&format!("-D urls=http://{}/x", server.address))
        .says("it timed out after 300ms");
}

#[test]
fn no_file_of_a_source_looks_newer_than_another() {
    let project = Project::new("params: {n: 0}\nnodes:\n  a: {source: ./src, run: 'make -s; echo ${{ n }}'}");
    // As autotools ship it: made files that must not be made again.
    project.write("src/Makefile", "all: a.made z.made\na.made: z.in\n\tfalse\nz.made: a.in\n\tfalse\n");
    project.sh("cd src; touch {a,z}.{made,in}; mkdir many; touch many/{1..2000}; echo $(seq 500000) > m");
    project.build("");
    project.write("src/z.in", "edited").build("").ran("a");
    assert_eq!(project.sh("find out/.kiln/work/a/src -type f -printf '%T@\\n' | sort -u | wc -l"), "1");
}

#[test]
fn a_failure_names_a_forgotten_strip_and_a_space_in_the_path() {
    let project = Project::new(
        "nodes:\n  src: {download: ../lib.tar}\n  lib: {source: src, run: ./configure}"
            .replace("../", "@ROOT@/")
            .as_str(),
    );
    project.write_program("../lib-1.0/configure", "#!/bin/sh").sh("tar -C .. -cf ../lib.tar lib-1.0");
    project.fails("").says("its source holds only the folder lib-1.0; `strip: 1`").omits("space");
    project.second_checkout().fails("").says("the project's path has a space");
}

#[test]
fn sparse_files_and_odd_names_unpack_from_every_tar_format() {
    let project = Project::new(PIPELINE);
    let long = "long".repeat(30);
    project.write(&format!("../top/{long}/line\nbreak"), "text").sh(&format!(
        "cd ../top; truncate -s 70K hole; ln -s '{long}/line\nbreak' link; cd {long}
        for part in $(seq 30); do truncate -s +16K parts; echo $part >> parts; done; truncate -s +16K parts"
    ));
    let pax = ["0.0", "0.1", "1.0"].map(|version| format!("tar -S --format=posix --sparse-version={version}"));
    let others = ["tar -S --format=gnu", "tar -S --format=oldgnu -V label", "tar -g snapshot", "bsdtar"];
    for (index, tool) in pax.iter().map(String::as_str).chain(others).enumerate() {
        project.sh(&format!("cd ..; {tool} -czf {index}.tgz top"));
        project.build(&format!("-D urls=../{index}.tgz -D strip=1"));
        assert!(project.tree("out/d") == project.tree("../top"), "{tool}");
        project.build(&format!("-D urls=../{index}.tgz -D strip=1")).ran("");
    }
}

#[test]
fn a_damaged_tar_is_refused() {
    let project = Project::new(PIPELINE);
    project.sh("cd ..; seq 1000 > a; echo b > b; tar --format=posix -cf whole.tar a b; tar -cf b.tar b");
    for (damage, complaint) in [
        (": > bad.tar", "it is empty"),
        ("head -c 3000 whole.tar > bad.tar", "at its member a: it is cut short"),
        ("head -c 1024 whole.tar > bad.tar", "it ends before its last member"),
        ("sed 's/.. mtime=/99 mtime=/' whole.tar > bad.tar", "a pax header is damaged"),
        ("{ head -c 1536 b.tar; cat b.tar; } > bad.tar", "a lone block of zeros"),
    ] {
        project.sh(&format!("cd ..; {damage}"));
        project.fails("-D urls=../bad.tar").says(complaint);
    }
}

#[test]
fn the_name_decides_what_is_unpacked() {
    let project = Project::new(PIPELINE);
    craft(&project, "a.zip", "add('x')");
    craft(&project, "a.tar", "add('PKG-INFO')");
    project.write("../text", "PK is how this starts");
    for (content, name, expected) in [
        ("text", "notes", "notes"),
        ("text", "notes.txt", "notes.txt"),
        ("a.zip", "model.pt", "model.pt"),
        ("a.zip", "resnet-1.5.npz", "resnet-1.5.npz"),
        ("a.tar", "tool.gem", "tool.gem"),
        ("a.zip", "main", "x"),
        ("a.zip", "get.php", "x"),
        ("a.zip", "release-2.x", "x"),
        ("a.tar", "v1.2", "PKG-INFO"),
        ("a.tar", "v1.2.0-rc1", "PKG-INFO"),
    ] {
        project.sh(&format!("cp ../{content} ../{name}"));
        project.build(&format!("-D urls=../{name}"));
        assert_eq!(project.names("out/d"), [expected]);
    }
    project.edit("kiln.yaml", "{url:", "{unpack: true, url:").build("-D urls=../model.pt");
    assert_eq!(project.names("out/d"), ["x"]);
    project.fails("-D urls=../notes").says("cannot unpack notes");
}

#[test]
fn a_replaced_local_file_is_never_passed_over() {
    for url in ["vendor/file", "file://@ROOT@/project/vendor/file"] {
        let project = Project::new(&format!("nodes: {{d: {{download: '{url}'}}}}"));
        project.write("vendor/file", "old").build("");
        project.sh("touch vendor/file");
        project.build("").ran("");
        project.write("vendor/file", "new").fails("").says("vendor/file was replaced").says("run `kiln update`");
        project.write("vendor/file", "old").build("").ran("");
        project.write("vendor/file", "new").kiln("update").exits(0);
        assert_eq!(project.read("out/d/file"), "new");
        project.remove("vendor").fails("").says("No such file");
    }
    let project = Project::new(PIPELINE);
    let arguments =
        format!("-D urls=../file -D sha256={}", project.write("../file", "old").sh("sha256sum ../file | cut -c-64"));
    project.build(&arguments);
    project.write("../file", "new").fails(&arguments).says("correct `sha256`");
    project.remove("../file").build(&arguments).ran("");
}
