//! Graphs with uneven durations, made so that a perfect schedule exists, against that schedule's length.

use crate::timing::{Site, heading, race as run};
use std::cell::Cell;
use std::time::Duration;

const MILLIS: u64 = 6000;

/// Fills each slot with jobs, back to back, and adds only edges that this schedule obeys.
fn pipeline(slots: usize, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut jobs: Vec<(u64, u64)> = Vec::new();
    for _ in 0..slots {
        let mut start = 0;
        while start < MILLIS {
            let longest = if random.u8(..6) == 0 { 3000 } else { 500 };
            let end = (start + random.u64(100..longest)).min(MILLIS);
            jobs.push((start, end));
            start = end;
        }
    }
    random.shuffle(&mut jobs);
    let node = |(number, &(start, end)): (usize, &(u64, u64))| {
        let earlier = (0..jobs.len()).filter(|&other| jobs[other].1 <= start);
        let count = random.usize(..3);
        let deps: Vec<String> =
            random.choose_multiple(earlier, count).into_iter().map(|dep| format!("n{dep}")).collect();
        format!(
            "  n{number}: {{deps: [{}], run: 'sleep {}; : ${{{{ round }}}}'}}\n",
            deps.join(", "),
            (end - start) as f64 / 1000.0
        )
    };
    format!("params: {{round: 0}}\nnodes:\n{}", jobs.iter().enumerate().map(node).collect::<String>())
}

pub(crate) fn race() {
    heading();
    for (slots, seed) in [(2, 1), (4, 2), (4, 3), (8, 4), (8, 5)] {
        let (site, round) = (Site::new(), Cell::new(0));
        site.write("kiln.yaml", pipeline(slots, seed));
        let build = || site.time(&format!("kiln build -j{slots} -D round={}", round.replace(round.get() + 1)));
        build();
        let nodes = site.read("kiln.yaml").matches("sleep").count();
        run(
            &format!("second build of {nodes} nodes on {slots} slots"),
            1,
            &[("kiln", Some(&build)), ("a perfect schedule", Some(&|| Duration::from_millis(MILLIS)))],
        );
    }
}
