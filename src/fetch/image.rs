//! The images that a build file takes from outside, and their pins.

use super::image_words::{Values, Words};
use super::{Fetcher, Pin};
use crate::exec::container::ContainerEngine;
use crate::model::plan::Env;
use anyhow::{Context, Result, ensure};
use parse_dockerfile::{Command, Instruction, RunInstruction, UnescapedString};
use std::ops::Range;

/// A build file, read as far as needed to know which images go into its last stage.
pub struct BuildFile {
    text: String,
    /// In the order of the file.
    references: Vec<Reference>,
}

/// A name in `FROM`, `COPY --from` or `RUN --mount=from`.
struct Reference {
    /// The word that holds it, and what stands before and after the name there.
    span: Range<usize>,
    around: (String, String),
    /// With its arguments expanded.
    name: String,
    /// The stage that uses it, and the one that it names, if any.
    user: usize,
    stage: Option<usize>,
}

#[derive(Default)]
struct Stage {
    name: Option<String>,
    values: Values,
    /// Its `FROM` among the references, if it is no more than another name for that.
    alias_of: Option<usize>,
}

/// Whether a name always means the same image.
pub fn is_exact(name: &str) -> bool {
    name.contains("sha256:")
}

impl BuildFile {
    pub fn parse(text: String, arguments: &Env) -> Result<BuildFile> {
        let readable = without_here_documents(&text)?;
        let file = parse_dockerfile::parse(&readable)?;
        let words = Words::new(file.parser_directives.escape.as_ref().map_or('\\', |escape| escape.value.value));
        let line = |word: &UnescapedString| format!("on line {}", 1 + text[..word.span.start].matches('\n').count());
        let mut global = automatic_arguments();
        global.iter_mut().for_each(|(name, value)| _ = arguments.get(name).inspect(|given| value.clone_from(given)));
        for argument in file.global_args().map(|argument| &argument.arguments) {
            words.declare(&argument.value, (arguments, &Values::new()), &mut global).with_context(|| line(argument))?;
        }
        let (mut stages, mut references) = (Vec::<Stage>::new(), Vec::new());
        let stage_named = |stages: &[Stage], name: &str| {
            stages.iter().rposition(|stage| stage.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
        };
        let last = file.stages().len() - 1;
        for (user, written) in file.stages().enumerate() {
            let image = &written.from.image;
            let name = words.expand(&image.value, &global).with_context(|| line(image))?;
            let stage = stage_named(&stages, &name);
            let mut values = stage.map(|base| stages[base].values.clone()).unwrap_or_default();
            let is_alias = written.instructions.is_empty() && written.from.options.is_empty() && name != "scratch";
            let alias_of = is_alias.then_some(references.len());
            references.push(Reference { span: image.span.clone(), around: Default::default(), name, user, stage });
            for instruction in written.instructions {
                let flags = match instruction {
                    // The triggers of the last stage are for other builds.
                    Instruction::Onbuild(trigger) if user < last => flags_of(&trigger.instruction),
                    instruction => flags_of(instruction),
                };
                for (word, (before, name, after)) in flags.iter().filter_map(source_in) {
                    let visible = global.clone().into_iter().chain(values.clone()).collect();
                    let name = words.expand(name, &visible).with_context(|| line(word))?;
                    let stage = name.parse().ok().filter(|&index| index < user).or_else(|| stage_named(&stages, &name));
                    let around = (before.to_owned(), after.to_owned());
                    references.push(Reference { span: word.span.clone(), around, name, user, stage });
                }
                // A value that cannot be expanded is the engine's to refuse.
                let _ = match instruction {
                    Instruction::Arg(it) => words.declare(&it.arguments.value, (arguments, &global), &mut values),
                    Instruction::Env(it) => words.assign(&it.arguments.value, &mut values),
                    _ => Ok(()),
                };
            }
            stages.push(Stage {
                name: written.from.as_.as_ref().map(|(_, name)| name.value.to_string()),
                values,
                alias_of,
            });
        }
        // A flag may name a later stage. `FROM` comes first in its stage, and may not.
        for at in 1..references.len() {
            if references[at].stage.is_none() && references[at].user == references[at - 1].user {
                references[at].stage =
                    stage_named(&stages, &references[at].name).filter(|&it| it != references[at].user);
            }
        }
        // Podman 4 deletes the image of such a stage as a leftover, so the stage is kept out of the build.
        for at in 0..references.len() {
            while let Some(from) = references[at].stage.and_then(|stage| stages[stage].alias_of) {
                (references[at].name, references[at].stage) = (references[from].name.clone(), references[from].stage);
            }
        }
        // Engines skip the stages that the last one does not need, such as those for other platforms.
        let (mut is_needed, mut pending) = (vec![false; stages.len()], vec![last]);
        while let Some(stage) = pending.pop() {
            if !std::mem::replace(&mut is_needed[stage], true) {
                pending.extend(references.iter().filter(|it| it.user == stage).filter_map(|it| it.stage));
            }
        }
        references.retain(|reference| is_needed[reference.user]);
        for Reference { name, span, .. } in &references {
            let (written, line) = (&text[span.clone()], 1 + text[..span.start].matches('\n').count());
            let is_name = !name.is_empty() && !name.starts_with('-') && !name.contains(char::is_whitespace);
            ensure!(
                is_name,
                "`{written}` on line {line} gives `{name}`, which names no image; set its argument in `args`"
            );
        }
        Ok(BuildFile { text, references })
    }

    /// The images from outside the file.
    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.references.iter().filter(|it| it.is_outside()).map(|it| it.name.as_str())
    }

    /// The text with each image under its exact name. Stages are spelled out too, so the engine takes the same ones.
    pub fn pinned(&self, exact: impl Fn(&str) -> Result<String>) -> Result<String> {
        let mut text = self.text.clone();
        for reference in self.references.iter().rev() {
            let Reference { span, around: (before, after), name, .. } = reference;
            let name = if reference.is_outside() { exact(name)? } else { name.clone() };
            text.replace_range(span.clone(), &format!("{before}{name}{after}"));
        }
        Ok(text)
    }
}

impl Reference {
    fn is_outside(&self) -> bool {
        self.stage.is_none() && self.name != "scratch"
    }
}

fn flags_of<'i, 't>(instruction: &'i Instruction<'t>) -> &'i [parse_dockerfile::Flag<'t>] {
    match instruction {
        Instruction::Copy(copy) => &copy.options,
        Instruction::Run(run) => &run.options,
        _ => &[],
    }
}

/// A flag's value, split around the stage or image that it names.
fn source_in<'f>(flag: &'f parse_dockerfile::Flag) -> Option<(&'f UnescapedString<'f>, (&'f str, &'f str, &'f str))> {
    let word = flag.value.as_ref()?;
    let text: &str = &word.value;
    if flag.name.value == "from" {
        return Some((word, ("", text, "")));
    }
    let lower = Some(text.to_ascii_lowercase()).filter(|_| flag.name.value == "mount")?;
    let is_field = |&at: &usize| at == 0 || text[..at].ends_with([',', '"', '\'']);
    let start = lower.match_indices("from=").map(|(at, _)| at).find(is_field)? + "from=".len();
    let mut name = text[start..].split(',').next()?;
    if !name.starts_with(['"', '\'']) {
        name = name.trim_end_matches(['"', '\'']);
    }
    Some((word, (&text[..start], name, &text[start + name.len()..]))).filter(|_| !name.is_empty())
}

/// What every engine defines for a build on this machine.
fn automatic_arguments() -> Values {
    let (architecture, variant) = match std::env::consts::ARCH {
        "x86_64" => ("amd64", ""),
        "x86" => ("386", ""),
        "aarch64" => ("arm64", ""),
        "arm" => ("arm", "v7"),
        "powerpc64" => ("ppc64le", ""),
        "loongarch64" => ("loong64", ""),
        other => (other, ""),
    };
    let platform = format!("linux/{architecture}/{variant}");
    let parts =
        [("PLATFORM", platform.trim_end_matches('/')), ("OS", "linux"), ("ARCH", architecture), ("VARIANT", variant)];
    let of = |side| parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned()));
    ["BUILD", "TARGET"].into_iter().flat_map(of).collect()
}

/// The text with spaces in place of the here-documents of `RUN`. The parser knows only one that starts the command,
/// and would take the lines of `RUN python3 <<END` for instructions.
fn without_here_documents(text: &str) -> Result<String> {
    let (mut text, mut done) = (text.to_owned(), 0);
    loop {
        let mut found = None;
        for instruction in parse_dockerfile::parse_iter(&text)? {
            let instruction = match instruction? {
                Instruction::Onbuild(trigger) => *trigger.instruction,
                instruction => instruction,
            };
            let Instruction::Run(RunInstruction { arguments: Command::Shell(command), here_docs, .. }) = instruction
            else {
                continue;
            };
            let ends = super::image_words::here_document_ends(command.value);
            if !ends.is_empty() && command.span.start >= done {
                found = Some((here_docs.last().map_or(command.span.end, |first| first.span.end), ends));
                break;
            }
        }
        let Some((last_line, ends)) = found else { return Ok(text) };
        let start = text[last_line..].find('\n').map_or(text.len(), |at| last_line + at + 1);
        let mut lines = text[start..].split_inclusive('\n');
        done = start;
        for (end, is_indented) in ends {
            let is_end = |line: &str| {
                done += line.len();
                line.trim_end_matches(['\r', '\n']).trim_start_matches(|c| is_indented && c == '\t') == end
            };
            ensure!(
                lines.any(is_end),
                "no line `{end}` ends the here-document after line {}",
                text[..start].lines().count()
            );
        }
        let blank: String = text[start..done].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }).collect();
        text.replace_range(start..done, &blank);
    }
}

impl Fetcher<'_> {
    /// Makes sure that the engine has an image, and returns its exact name. With `renew`, asks the registry first.
    pub fn obtain_image(&self, name: &str, pinned: Option<&Pin>, renew: bool) -> Result<Pin> {
        let engine = ContainerEngine::find()?;
        let wanted = pinned.map_or_else(|| name.to_owned(), Pin::to_string);
        let is_here = engine.has(self.runner, &wanted)?;
        if !is_here || (renew && !name.starts_with("localhost/")) {
            self.may_reach(&format!("docker://{wanted}"))?;
            let pulled = engine.pull(self.runner, &wanted);
            pulled.with_context(|| {
                format!(
                    "cannot get the image {wanted}{}",
                    if pinned.is_some() { "; `kiln update` pins it anew" } else { "" }
                )
            })?;
        }
        pinned.cloned().map_or_else(|| engine.exact_name(self.runner, name).map(Pin::Fixed), Ok)
    }
}

#[test]
fn images_are_found_through_arguments_and_past_stages() {
    let images = |text: &str| {
        let arguments = [("ROOT".to_owned(), "alpine".to_owned())].into();
        let [unix, dos] = [text.to_owned(), text.replace('\n', "\r\n")]
            .map(|text| BuildFile::parse(text, &arguments).unwrap().images().collect::<Vec<_>>().join(" "));
        assert_eq!(unix, dos);
        unix
    };
    for (text, expected) in [
        (
            "ARG ROOT=debian\nARG TAG\nFROM --platform=x ${ROOT}:${TAG:-12} AS Build\nRUN a \\\n from b\nFROM build",
            "alpine:12",
        ),
        ("FROM unused\nFROM a\nFROM scratch\nCOPY --from=1 x y\nCOPY --from=\"b\" x y\n", "a b"),
        ("FROM a\nRUN <<A cat && cat <<-'B' >f\nfrom x\nA\n\tfrom y\n\tB\nCOPY --from=b x y\n", "a b"),
        (
            "FROM a\nRUN cat \\\n <<A\nfrom \\\nA\nRUN echo '<<B' $((1<<2)) $(( 1 << 2 )) <<<c\nCOPY <<C f\nfrom z\nC\n",
            "a",
        ),
        ("FROM a\nARG V=1\nENV I=b\nRUN --mount=type=cache,target=/c --mount=from=$I:$V,target=/x true\n", "a b:1"),
        ("FROM a AS one\nONBUILD COPY --from=b x y\nFROM one\nONBUILD COPY --from=c x y\n", "a b"),
        (
            "ARG A=\"x y\" V=1.2.3 \\\n# note\n R\nFROM ${R:+$R/}${A#x?}:${V%.*}-${V%%.*}-${V//./_}${R-z}\n",
            "y:1.2-1-1_2_3z",
        ),
    ] {
        assert_eq!(images(text), expected, "{text}");
    }
}
