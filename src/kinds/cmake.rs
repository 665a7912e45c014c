//! `cmake`: configure, build and install.

use super::run::script_step;
use super::{Draft, Inside, require};
use crate::expr::ScriptField;
use crate::model::plan::{Action, Commands, Keep, Parallelism, Role, Step, result_path, work_path};
use crate::yaml::{Mistake, Yaml};
use serde::Deserialize;
use std::collections::BTreeMap;

/// The initial cache. Any option of the user's overrides it, and CMake does not call an unused one a mistake.
const DEFAULTS: &str = r#"set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "")
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib" CACHE STRING "")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON CACHE BOOL "")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON CACHE BOOL "")
set(CMAKE_POLICY_VERSION_MINIMUM 3.5 CACHE STRING "")
set(CMAKE_INSTALL_MESSAGE NEVER CACHE STRING "")
"#;

/// Read after every `project()`. Directory options survive whatever is done to `CMAKE_<LANG>_FLAGS`.
///
/// To shorten the paths of system headers, GCC asks about every folder on the way to each, which is three quarters of
/// what it has traced. The flag that stops this is left out wherever a Clang tool may get to see it.
const PROJECT_INCLUDE: &str = r#"get_filename_component(_kiln_project "${CMAKE_CURRENT_LIST_DIR}/../../../.." ABSOLUTE)
string(REPLACE ">" "$<ANGLE-R>" _kiln_project "${_kiln_project}")
foreach(_kiln_language C CXX ASM)
  if(CMAKE_${_kiln_language}_COMPILER_ID STREQUAL "GNU" AND NOT _kiln_language STREQUAL "ASM")
    set(_kiln_readers "$<BOOL:${CMAKE_EXPORT_COMPILE_COMMANDS}>,$<BOOL:$<TARGET_PROPERTY:EXPORT_COMPILE_COMMANDS>>")
    foreach(_kiln_tool CLANG_TIDY INCLUDE_WHAT_YOU_USE ICSTAT)
      string(APPEND _kiln_readers ",$<BOOL:$<TARGET_PROPERTY:${_kiln_language}_${_kiln_tool}>>")
    endforeach()
    add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:${_kiln_language}>,$<NOT:$<OR:${_kiln_readers}>>>:-fno-canonical-system-headers>")
  endif()
  if(CMAKE_${_kiln_language}_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
    add_compile_options("$<$<COMPILE_LANGUAGE:${_kiln_language}>:-ffile-prefix-map=${_kiln_project}=.>")
  endif()
endforeach()
foreach(_kiln_file IN LISTS KILN_PROJECT_INCLUDE)
  include("${_kiln_file}")
endforeach()
"#;

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    /// Cache variables, as `NAME: value` or `NAME:TYPE: value`.
    #[serde(default)]
    options: BTreeMap<String, String>,
    /// The folder of the source that has the top `CMakeLists.txt`.
    #[serde(default)]
    dir: Inside,
    /// What to build. By default everything.
    #[serde(default)]
    targets: Vec<String>,
    /// Whether to run `cmake --install`. By default true.
    install: Option<bool>,
    /// Install only these components.
    #[serde(default)]
    components: Vec<String>,
    /// By default `Ninja`.
    generator: Option<String>,
    /// A script that runs last, in the build folder.
    after: Option<ScriptField>,
}

pub(super) fn plan(yaml: &Yaml, draft: &mut Draft) -> Result<Action, Mistake> {
    let Fields { options, dir: Inside(dir), targets, install, components, generator, after } = yaml.decode()?;
    let work = work_path(draft.name);
    let build = format!("{work}/build");
    let generator = generator.unwrap_or_else(|| "Ninja".to_owned());
    let uses_ninja = generator.starts_with("Ninja");
    let cmake = |label: &str, args: Vec<String>, role| Step {
        label: format!("cmake {label}"),
        program: "cmake".to_owned(),
        args,
        role,
        ..Step::default()
    };

    let mut arguments = vec![
        format!("-S{work}/src/{dir}"),
        format!("-B{build}"),
        format!("-G{generator}"),
        format!("-C{work}/defaults.cmake"),
    ];
    arguments.extend([
        format!("-DCMAKE_INSTALL_PREFIX={}", result_path(draft.name)),
        format!("-DCMAKE_PROJECT_INCLUDE={work}/project.cmake"),
    ]);
    for (name, value) in &options {
        let variable = name.split(':').next().unwrap_or_default();
        require(
            !variable.is_empty() && !name.contains('=') && !name.starts_with("-D"),
            name,
            format!("write the option `{name}` as `NAME: value`"),
        )?;
        require(
            variable != "CMAKE_INSTALL_PREFIX",
            name,
            "kiln sets CMAKE_INSTALL_PREFIX to the node's result; remove this option",
        )?;
        arguments.push(format!(
            "-D{}={value}",
            if variable == "CMAKE_PROJECT_INCLUDE" { "KILN_PROJECT_INCLUDE" } else { name }
        ));
    }
    let configure = Step {
        makes: vec![format!("{build}/CMakeCache.txt")],
        tools: uses_ninja.then(|| "ninja".to_owned()).into_iter().collect(),
        ..cmake("configure", arguments, Role::Remembered)
    };

    let targets = targets.into_iter().flat_map(|target| ["--target".to_owned(), target]);
    let arguments = ["--build".to_owned(), build.clone()].into_iter().chain(targets).collect();
    let parallelism = if uses_ninja { Parallelism::Ninja } else { Parallelism::JobServer };
    let mut steps = vec![configure, Step { parallelism, ..cmake("build", arguments, Role::Build) }];

    let install_step = |more: &[&str]| {
        let arguments = ["--install", &build].iter().chain(more).map(|&argument| argument.to_owned()).collect();
        // The folder is empty and kiln sets the times in it, so CMake need not compare or copy any.
        let env = [("CMAKE_INSTALL_ALWAYS".to_owned(), "1".to_owned())].into();
        Step { env, ..cmake("install", arguments, Role::Collect) }
    };
    steps.extend((install.unwrap_or(true) && components.is_empty()).then(|| install_step(&[])));
    steps.extend(components.iter().map(|component| install_step(&["--component", component])));
    steps.extend(after.map(|ScriptField(script)| Step {
        folder: Some(build.clone()),
        role: Role::Collect,
        ..script_step("the `after` script", script)
    }));

    let files = [("defaults.cmake", DEFAULTS), ("project.cmake", PROJECT_INCLUDE)]
        .map(|(name, text)| (name.to_owned(), text.to_owned()));
    Ok(Action::Commands(Commands { files: files.into(), steps, keep: Keep::ByTimes, relative_rpaths: true }))
}
