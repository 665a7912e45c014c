//! The `image` kind and `container`, on real Podman with a store of the test's own.

use crate::harness::Project;

/// Gives the project a Podman that has one image, `localhost/NAME`, with busybox in it. `volumes` go into every container.
pub(crate) fn with_podman(project: Project, name: &str, volumes: &[&str]) -> Project {
    let limits = "default_ulimits = ['nofile=1024:1024', 'nproc=4096:4096']";
    let conf = format!(
        "[containers]\nnetns = 'none'\n{limits}\nvolumes = {volumes:?}\n[engine]\nruntime = 'runc'\nevents_logger = 'none'\ntmp_dir = '@ROOT@/podman/tmp'\n"
    );
    project.write("../podman/containers.conf", &conf);
    project.write(
        "../podman/storage.conf",
        "[storage]\ndriver = 'vfs'\ngraphroot = '@ROOT@/podman/graph'\nrunroot = '@ROOT@/podman/run'\n",
    );
    let project = project
        .with("CONTAINERS_CONF", "@ROOT@/podman/containers.conf")
        .with("CONTAINERS_STORAGE_CONF", "@ROOT@/podman/storage.conf");
    // A Docker that is installed and does not work, whatever the machine has.
    project.write_program("../bin/docker", "#!/bin/sh\necho 'Cannot connect to the Docker daemon' >&2; exit 1");
    project.sh("mkdir -p @ROOT@/base/{bin,tmp}; cd @ROOT@/base; cp $(command -v busybox) bin; for tool in $(bin/busybox --list); do [ -e bin/$tool ] || ln -s busybox bin/$tool; done");
    import_base(&project, name);
    project
}

pub(crate) fn import_base(project: &Project, name: &str) {
    project.sh(&format!(
        "tar -C @ROOT@/base -c . | podman import --quiet --change ENV=PATH=/usr/bin:/bin - localhost/{name}"
    ));
}

fn project() -> Project {
    let project = Project::new(
        "params: {word: one}\nnodes:
  image: {source: ./context, network: true, image: {args: {WORD: '${{ word }}'}}}
  dep: {run: 'mkdir \"$out/bin\"; printf \"#!/bin/sh\\necho tool\" > \"$out/bin/tool\"; chmod +x \"$out/bin/tool\"'}
  inside:
    container: image
    deps: dep
    inputs: [declared, dir]
    secrets: TOKEN
    run: |
      echo $(cat /word declared dir/*) $(tool) $(id -u) ${#TOKEN} $(ls) ${{ word }} > \"$out/f\"
      ! touch declared && ! touch new && ! touch out/dep/x",
    );
    project.write(
        "context/Dockerfile",
        "FROM localhost/base\nARG WORD\nRUN echo \"$WORD\" > /word && test -n \"$https_proxy\"\n",
    );
    project.write("declared", "d ").write("dir/a", "a").write("hidden", "");
    with_podman(project, "base", &[])
        .with("https_proxy", "http://me:made-up-password@127.0.0.1:9")
        .with("TOKEN", "made-up")
}

#[test]
fn a_script_in_an_image_sees_only_what_it_declares() {
    let project = project();
    let first = project.build("");
    let user = if rustix::process::geteuid().is_root() { "0" } else { &project.sh("podman unshare id -u") };
    assert_eq!(project.read("out/inside/f"), format!("one d a tool {user} 7 declared dir out one\n"));
    assert_eq!(project.names("out/image"), ["id", "image.tar"]);
    project.sh("! grep -qF -e made-up-password -e 127.0.0.1:9 out/image/image.tar");
    project.write("hidden", "changed").with("https_proxy", "http://127.0.0.1:10").build("").ran("");
    project.build("-D 'word=$(two)'").ran("image inside");

    let elsewhere = project.second_checkout().with("TZ", "Asia/Tokyo").with("KILN_CACHE_DIR", "@ROOT@/fresh");
    elsewhere.sh("touch -d 2001-01-01 context/*; umask 077; kiln build");
    assert_eq!(elsewhere.build("").field("image", "result"), first.field("image", "result"));
}

#[test]
fn a_hit_is_loaded_into_an_engine_that_lacks_it() {
    let project = project();
    project.build("");
    let id = project.read("out/image/id");
    project.sh(&format!("podman rmi {id}"));
    project.remove("out").write("declared", "e ").build("").ran("inside");
    project.sh(&format!("podman rmi {id}"));
    project.build("image").ran("");
    project.sh(&format!("podman image exists {id}"));
}

#[test]
fn base_images_are_pinned() {
    let project = project();
    project
        .edit(
            "kiln.yaml",
            "nodes:",
            "nodes:\n  direct: {container: localhost/base, run: 'cat /release > \"$out/f\" || true'}",
        )
        .build("");
    assert!(project.read("kiln.lock").contains("image:\n  localhost/base: sha256:"));
    project.write("../base/release", "2");
    import_base(&project, "base");
    project.build("").ran("");
    project.build("direct --force");
    assert_eq!(project.read("out/direct/f"), "");
    project.kiln("update").exits(0).says("kiln.lock: localhost/base: sha256:");
    project.build("").ran("direct image inside");
    assert_eq!(project.read("out/direct/f"), "2");
}

#[test]
fn a_stopped_node_leaves_no_container_and_no_engine_is_an_error() {
    let project =
        with_podman(Project::new("nodes: {a: {container: localhost/base, timeout: 3s, run: sleep 600}}"), "base", &[]);
    project.fails("").says("timed out");
    assert_eq!(project.sh("podman ps --all --quiet"), "");
    project
        .with("KILN_CONTAINER_ENGINE", "docker")
        .fails("")
        .says("no container engine works here (docker: Cannot connect to the Docker daemon)");
}

fn pinned_images(project: &Project) -> String {
    project.sh("sed -n 's/^  \\(.*\\): sha256:.*/\\1/p' kiln.lock | xargs")
}

#[test]
fn every_image_that_a_build_file_takes_is_pinned() {
    let project = Project::new(
        "nodes:\n  image: {source: ./context, image: {}}\n  inside: {container: image, run: 'cat /copied /mounted > \"$out/f\"'}",
    );
    let project = with_podman(project, "base", &[]);
    let release = |text: &str| {
        project.write("../base/release", text);
        ["copied", "mounted"].iter().for_each(|name| import_base(&project, name));
    };
    release("1");
    let lines = [
        "# escape=`",
        "ARG HOST=localhost NAME=base",
        "FROM\t${HOST}/${NAME} AS base-linux",
        "FROM localhost/absent AS base-windows",
        "FROM `\r\n  base-${TARGETOS}",
        "COPY --from=localhost/copied /release /copied",
        "RUN --mount=type=bind,from=localhost/mounted,target=/m cp /m/release /mounted",
    ];
    project.write("context/Dockerfile", &lines.join("\r\n")).build("");
    assert_eq!(pinned_images(&project), "localhost/base localhost/copied localhost/mounted");
    release("2");
    project.build("--locked --cache-dir ../fresh").ran("image inside");
    assert_eq!(project.read("out/inside/f"), "11");
    project.kiln("update").exits(0);
    project.build("").ran("image inside");
    assert_eq!(project.read("out/inside/f"), "22");
}

/// `update` pins without building, so this holds for an engine that is too old for here-documents too.
#[test]
fn a_here_document_names_no_image() {
    let architecture = if std::env::consts::ARCH == "x86_64" { "amd64" } else { "arm64" };
    let name = format!("base-{architecture}");
    let project = with_podman(Project::new("nodes: {image: {source: ./context, image: {}}}"), &name, &[]);
    project.write(
        "context/Dockerfile",
        "FROM localhost/base-$TARGETARCH\nRUN python3 <<END\nfrom pathlib import Path\nEND\n",
    );
    project.kiln("update").exits(0);
    assert_eq!(pinned_images(&project), format!("localhost/{name}"));
    project.edit("context/Dockerfile", "\nEND", "").fails("").says("no line `END` ends the here-document after line 2");
}
