//! Evaluates expressions for one node, and notes what they reach for.

use super::names::{Binding, Instance, Names};
use super::{as_text, is_nothing};
use crate::exec::container::ContainerEngine;
use crate::exec::find_in;
use crate::model::plan::result_path;
use crate::model::secrets::{self, Inserted};
use crate::model::{Map, Set};
use crate::yaml::{Mistake, Spot, parse_bool};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Object, ValueKind};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, Value};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

const BUILT_IN: [&str; 6] = ["out", "read", "which", "container_engine", "host", "self"];
/// What `read()` gives until the file exists. It passes for a number, a flag and a version.
const STAND_IN: &str = "0";
/// What `container_engine()` asks `which()` for. No program has this name.
const ANY_ENGINE: &str = "/a container engine";
const MOST_STEPS: u64 = 1_000_000;
const DEEPEST_VARS: usize = 32;

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Strict);
    jinja.add_filter("version", |text: String, parts: Option<usize>| {
        let numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse::<u64>().ok());
        numbers.take(parts.unwrap_or(usize::MAX)).collect::<Vec<_>>()
    });
    jinja.set_fuel(Some(MOST_STEPS));
    jinja.set_auto_escape_callback(|_| minijinja::AutoEscape::None);
    let mut syntax = SyntaxConfig::builder();
    syntax.variable_delimiters("${{", "}}").block_delimiters("${%", "%}").comment_delimiters("${%#", "#%}");
    jinja.set_syntax(
        syntax
            .trim_blocks(true)
            .lstrip_blocks(true)
            .keep_trailing_newline(true)
            .build()
            .expect("the delimiters differ"),
    );
    jinja.set_formatter(|output, state, value| match value.is_undefined() {
        true => minijinja::escape_formatter(output, state, value),
        false => Ok(output.write_str(&as_text(value))?),
    });
    jinja
});

/// The text of each (node, file) that `read()` may ask for.
pub type Reads = Map<(String, String), String>;

#[derive(Default)]
pub struct Effects {
    /// Nodes that `out()` reached.
    pub results: Vec<String>,
    /// What `read()` reached, as (node, file).
    pub reads: Vec<(String, String)>,
    /// Values that rest on a `read()` that is not known yet.
    pub guesses: Vec<Spot>,
    /// What `which()` was asked, and its answers.
    pub programs: Vec<(String, Option<String>)>,
    /// The secrets among the values that were looked up or inserted.
    pub secrets: Vec<Inserted>,
}

#[derive(Clone)]
pub struct Evaluator {
    pub(super) scope: usize,
    shared: Arc<Shared>,
}

struct Shared {
    names: Arc<Names>,
    instance: Instance,
    reads: Reads,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    effects: Effects,
    /// Each evaluated var, and whether it rests on a guess.
    known: Map<(usize, String), (Value, bool)>,
    pending: Vec<(usize, String)>,
    /// How often a guess was used.
    guessed: usize,
    /// The real error behind the one that minijinja is passing up.
    failure: Option<Mistake>,
    /// A name whose text reads as "no" but counts as true.
    suspect: Option<(String, String)>,
}

/// What minijinja sees. With `alarm`, suspect texts are replaced by objects that report being tested.
#[derive(Clone)]
struct View {
    evaluator: Evaluator,
    alarm: Option<Arc<AtomicBool>>,
}

#[derive(Debug)]
struct Tripwire(Arc<AtomicBool>);

impl Object for Tripwire {
    fn is_true(self: &Arc<Self>) -> bool {
        !self.0.swap(true, Ordering::Relaxed)
    }
}

impl std::fmt::Debug for View {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("names")
    }
}

impl View {
    fn pass(&self, what: &str, outcome: Result<Value, Mistake>) -> Result<Value, Error> {
        let value = outcome.map_err(|mistake| {
            self.evaluator.state().failure.get_or_insert(mistake);
            Error::from(ErrorKind::InvalidOperation)
        })?;
        let Some(text) = value.as_str().filter(|text| parse_bool(text) == Some(false)) else { return Ok(value) };
        self.evaluator.state().suspect = Some((what.to_owned(), text.to_owned()));
        Ok(self.alarm.clone().map_or(value, |alarm| Value::from_object(Tripwire(alarm))))
    }
}

impl Object for View {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let (name, view) = (key.as_str()?, self.clone());
        let evaluator = &self.evaluator;
        if let Some(outcome) = evaluator.lookup(name) {
            return Some(self.pass(name, outcome).unwrap_or_else(Value::from));
        }
        Some(match name {
            "out" => Value::from_function(move |node: String| view.pass("out()", view.evaluator.out(&node))),
            "read" => Value::from_function(move |node: String, file: String| match view.evaluator.read(&node, file) {
                Ok(None) => Ok(STAND_IN.into()),
                known => view.pass("read()", known.map(|text| text.unwrap_or_default().into())),
            }),
            "which" => Value::from_function(move |program: String| view.evaluator.which(program)),
            "container_engine" => Value::from_function(move || view.evaluator.which(ANY_ENGINE.to_owned())),
            "host" => Value::from_pairs([("os", std::env::consts::OS), ("arch", std::env::consts::ARCH)]),
            "self" if !evaluator.instance().name.is_empty() => result_path(&evaluator.instance().name).into(),
            _ => return None,
        })
    }
}

impl Evaluator {
    /// `instance` has no name outside a node.
    pub fn new(names: &Arc<Names>, scope: usize, instance: Instance, reads: Reads) -> Evaluator {
        Evaluator { scope, shared: Arc::new(Shared { names: names.clone(), instance, reads, state: Mutex::default() }) }
    }

    /// For text in another file, on behalf of the same node.
    pub fn in_scope(&self, scope: usize) -> Evaluator {
        Evaluator { scope, shared: self.shared.clone() }
    }

    pub fn instance(&self) -> &Instance {
        &self.shared.instance
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().unwrap()
    }

    pub fn take_effects(&self) -> Effects {
        std::mem::take(&mut self.state().effects)
    }

    pub fn has_read(&self) -> bool {
        !self.state().effects.reads.is_empty()
    }

    pub fn resolve(&self, node: &str) -> Result<Vec<String>, Mistake> {
        self.shared.names.resolve(node, self.scope, self.instance())
    }

    pub fn resolve_one(&self, node: &str) -> Result<String, Mistake> {
        self.shared.names.resolve_one(node, self.scope, self.instance())
    }

    fn out(&self, node: &str) -> Result<Value, Mistake> {
        let node = self.resolve_one(node)?;
        let path = result_path(&node);
        if node != self.instance().name {
            self.state().effects.results.push(node);
        }
        Ok(path.into())
    }

    fn read(&self, node: &str, file: String) -> Result<Option<String>, Mistake> {
        let wanted = (self.resolve_one(node)?, file);
        let text = self.shared.reads.get(&wanted).cloned();
        let mut state = self.state();
        state.guessed += usize::from(text.is_none());
        state.effects.reads.push(wanted);
        Ok(text)
    }

    fn which(&self, program: String) -> Value {
        let found = Self::locate_program(&program);
        self.state().effects.programs.push((program, found.clone()));
        found.into()
    }

    /// What `which()` answers.
    pub fn locate_program(program: &str) -> Option<String> {
        if program == ANY_ENGINE {
            return Some(ContainerEngine::find().ok()?.program().display().to_string());
        }
        find_in(std::env::split_paths(&std::env::var_os("PATH")?), program)?.into_os_string().into_string().ok()
    }

    /// The value of a matrix axis, param or var.
    pub fn lookup(&self, name: &str) -> Option<Result<Value, Mistake>> {
        let found = self.bound_value(name)?;
        if let Some(value) = found.as_ref().ok().filter(|_| secrets::are_any()) {
            let items = value.try_iter().ok().filter(|_| value.kind() == ValueKind::Seq).into_iter().flatten();
            self.note_secrets(items.chain([value.clone()]).filter_map(|value| secrets::as_inserted(&as_text(&value))));
        }
        Some(found)
    }

    pub(super) fn note_secrets(&self, secrets: impl IntoIterator<Item = Inserted>) {
        self.state().effects.secrets.extend(secrets);
    }

    /// One that sees the same names, and whose effects count for nothing.
    pub(super) fn aside(&self) -> Evaluator {
        Evaluator::new(&self.shared.names, self.scope, self.instance().clone(), Reads::default())
    }

    fn bound_value(&self, name: &str) -> Option<Result<Value, Mistake>> {
        if let Some((_, value)) = self.instance().axes.iter().find(|(axis, _)| axis == name) {
            return Some(Ok(value.clone()));
        }
        let (yaml, scope, param) = match self.shared.names.scopes[self.scope].bindings.get(name)? {
            Binding::Given(value) => return Some(Ok(value.clone())),
            Binding::Written { yaml, scope, param } => (yaml, *scope, param),
        };
        let key = (self.scope, name.to_owned());
        let guessed_before = {
            let mut state = self.state();
            if let Some((value, is_guess)) = state.known.get(&key).cloned() {
                state.guessed += usize::from(is_guess);
                return Some(Ok(value));
            }
            if state.pending.contains(&key) || state.pending.len() >= DEEPEST_VARS {
                let chain: Vec<&str> = state.pending.iter().map(|(_, name)| name.as_str()).chain([name]).collect();
                return Some(Err(Mistake::new(
                    yaml.at,
                    format!(
                        "these names need each other, or nest more than {DEEPEST_VARS} deep: {}",
                        chain.join(" -> ")
                    ),
                )));
            }
            state.pending.push(key.clone());
            state.guessed
        };
        let value = self.in_scope(scope).value(yaml);
        let mut state = self.state();
        state.pending.pop();
        let is_guess = state.guessed > guessed_before;
        let value = value.and_then(|value| match param {
            Some(param) if !is_guess => param.admit(name, value).map_err(|mistake| mistake.at(yaml.at)),
            _ => Ok(value),
        });
        Some(value.inspect(|value| drop(state.known.insert(key, (value.clone(), is_guess)))))
    }

    /// Fails on a name that means nothing, even in a branch that is not taken. `also` are names to let pass.
    fn check_names(&self, used: impl IntoIterator<Item = String>, also: &Set<String>) -> Result<(), Mistake> {
        let axes = self.instance().axes.iter().map(|(axis, _)| axis.as_str());
        let bindings = &self.shared.names.scopes[self.scope].bindings;
        let others = axes.chain(also.iter().map(String::as_str)).chain(BUILT_IN);
        let is_known = |name: &str| {
            bindings.contains_key(name)
                || others.clone().any(|known| known == name)
                || JINJA.globals().any(|(known, _)| known == name)
        };
        match used.into_iter().filter(|name| !is_known(name)).min() {
            Some(name) => {
                Err(Mistake::unknown("name", &name, bindings.keys().map(String::as_str).chain(others.clone())))
            }
            None => Ok(()),
        }
    }

    /// Checks an expression's syntax and names without evaluating it.
    pub(super) fn compile<'s>(
        &self,
        source: &'s str,
        also: &Set<String>,
    ) -> Result<minijinja::Expression<'s, 's>, Mistake> {
        let jinja: &Environment<'s> = &JINJA;
        let expression = jinja.compile_expression(source).map_err(|error| described(&error).near(source))?;
        self.check_names(expression.undeclared_variables(false), also)?;
        Ok(expression)
    }

    pub(super) fn expression(&self, source: &str, at: Spot) -> Result<Value, Mistake> {
        let expression = self.compile(source, &Set::default()).map_err(|mistake| mistake.at(at))?;
        let secrets_before = self.state().effects.secrets.len();
        let value = self.run(at, |view| {
            let value = expression.eval(view)?;
            // `x if y` without `else` yields nothing, which prints. A missing attribute does not.
            if value.is_undefined() {
                JINJA.render_str("${{ value }}", Value::from_pairs([("value", value.clone())]))?;
            }
            Ok(value)
        });
        let used = self.state().effects.secrets.get(secrets_before..).unwrap_or_default().to_vec();
        if let Some(text) = value.as_ref().ok().and_then(Value::as_str) {
            self.note_secrets(secrets::register_derived(text, &used));
        }
        value.map_err(|mistake| mistake.at(at).near(source))
    }

    /// Renders a whole file, with `${% if %}` and `${% for %}`. `name` is for messages.
    pub fn template(&self, name: &str, text: &str, at: Spot) -> Result<String, Mistake> {
        let in_file = |line: Option<usize>, mistake: Mistake| match mistake.spot() {
            Some(_) => mistake,
            None => Mistake::new(at, format!("{name}:{}: {mistake}", line.unwrap_or(1))).near(name),
        };
        let template = JINJA.template_from_str(text).map_err(|error| in_file(error.line(), described(&error)))?;
        for used in template.undeclared_variables(false).into_iter().collect::<std::collections::BTreeSet<_>>() {
            let line = text.lines().position(|line| line.contains("${") && line.contains(&used)).map(|index| index + 1);
            self.check_names([used], &Set::default()).map_err(|mistake| in_file(line, mistake))?;
        }
        let line = std::cell::Cell::new(None);
        let rendered =
            self.run(at, |view| template.render(view).map(Value::from).inspect_err(|error| line.set(error.line())));
        Ok(as_text(&rendered.map_err(|mistake| in_file(line.get(), mistake))?))
    }

    fn run(&self, at: Spot, evaluate: impl Fn(Value) -> Result<Value, Error>) -> Result<Value, Mistake> {
        let view = |alarm| Value::from_object(View { evaluator: self.clone(), alarm });
        let (guessed_before, outer_suspect) = {
            let mut state = self.state();
            (state.guessed, state.suspect.take())
        };
        let outcome = evaluate(view(None));
        let mut state = self.state();
        let suspect = std::mem::replace(&mut state.suspect, outer_suspect.clone());
        if let Some(failure) = state.failure.take() {
            return Err(failure);
        }
        if state.guessed > guessed_before {
            state.effects.guesses.push(at);
            return Ok(outcome.ok().filter(|value| !is_nothing(value)).unwrap_or_else(|| STAND_IN.into()));
        }
        let value = outcome.map_err(|error| described(&error))?;
        let Some((what, text)) = suspect else { return Ok(value) };

        // minijinja has no hook for "used as a condition", so evaluate once more with tripwires, and keep nothing.
        let kept = (std::mem::take(&mut state.effects), state.known.clone(), state.guessed);
        drop(state);
        let alarm = Arc::new(AtomicBool::new(false));
        let _ = evaluate(view(Some(alarm.clone())));
        let mut state = self.state();
        (state.effects, state.known, state.guessed) = kept;
        (state.failure, state.suspect) = (None, outer_suspect);
        if alarm.load(Ordering::Relaxed) { Err(text_as_condition(&format!("`{what}`"), &text)) } else { Ok(value) }
    }
}

pub(super) fn text_as_condition(what: &str, text: &str) -> Mistake {
    let help = format!("give the param `type: bool`, or compare the text: … == '{text}'");
    Mistake::unplaced(format!("{what} is the text `{text}`, which as a condition would count as true")).help(help)
}

fn described(error: &Error) -> Mistake {
    Mistake::unplaced(match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => format!("this takes more than the limit of {MOST_STEPS} steps"),
        (ErrorKind::UndefinedError, _) => "this uses an attribute or item that does not exist".to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    })
}
