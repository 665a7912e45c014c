//! On a terminal: a line for each running node, and one for the whole build.

use crate::model::Map;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use std::time::{Duration, Instant};

const REDRAW: Duration = Duration::from_millis(120);

pub(super) struct Bars {
    all: MultiProgress,
    whole: ProgressBar,
    running: Map<String, Line>,
}

struct Line {
    bar: ProgressBar,
    /// When the longest path through this node should end, if its time is known.
    ends: Option<Instant>,
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is fixed").progress_chars("=> ")
}

impl Bars {
    pub(super) fn new(nodes: usize) -> Bars {
        let all = MultiProgress::new();
        let whole = all
            .add(ProgressBar::new(nodes as u64).with_style(style("[{bar:16.cyan}] {pos}/{len} {elapsed} {wide_msg}")));
        whole.enable_steady_tick(REDRAW);
        Bars { all, whole, running: Map::default() }
    }

    pub(super) fn print(&self, text: &str) {
        self.all.suspend(|| eprint!("{text}"));
    }

    pub(super) fn start(&mut self, node: &str, remaining: Option<Duration>) {
        // The name is part of the message, so that a narrow window cuts the line and does not wrap it.
        let bar = self.all.insert_before(
            &self.whole,
            ProgressBar::new_spinner().with_style(style("{spinner:.cyan} {elapsed:>4} {wide_msg}")),
        );
        bar.set_message(node.to_owned());
        bar.enable_steady_tick(REDRAW);
        self.running.insert(node.to_owned(), Line { bar, ends: remaining.map(|remaining| Instant::now() + remaining) });
    }

    pub(super) fn show(&self, node: &str, text: &str) {
        self.running.get(node).inspect(|line| line.bar.set_message(format!("{node}  {text}")));
    }

    pub(super) fn end(&mut self, node: &str) {
        self.running.remove(node).inspect(|line| {
            line.bar.finish_and_clear();
            self.all.remove(&line.bar);
        });
    }

    pub(super) fn advance(&self, done: usize) {
        self.whole.set_position(done as u64);
        let left = self.running.values().filter_map(|line| line.ends?.checked_duration_since(Instant::now())).max();
        self.whole.set_message(
            left.filter(|left| left.as_secs() > 0)
                .map_or(String::new(), |left| format!("about {} left", indicatif::HumanDuration(left))),
        );
    }
}

impl Drop for Bars {
    fn drop(&mut self) {
        self.running.values().for_each(|line| line.bar.finish_and_clear());
        self.whole.finish_and_clear();
    }
}
