//! Access histograms and cold classes, which are estimated from clock ticks.

use std::process::Command;

use profiler_memprof::raw;

use crate::support::{Lab, Profile, memprofd, run};

/// Any lifetime is long enough to be cold, so the access density alone decides.
const OPTIONS: [&str; 6] = ["--access-hz", "5000", "--cold-lifetime", "0s", "--cold-density", "1"];

fn record(lab: &Lab, options: &[&str], arguments: &[&str]) -> Profile {
    let mut program = Command::new(lab.build("gcc", "accesses.c"));
    lab.run_recording(&mut lab.record_command(options, program.args(arguments))).profile
}

fn share(histogram: &[u64], part: impl Fn(usize) -> bool) -> f64 {
    let in_part = histogram.iter().enumerate().filter(|&(at, _)| part(at)).map(|(_, count)| count);
    in_part.sum::<u64>() as f64 / histogram.iter().sum::<u64>() as f64
}

#[test]
fn ticks_find_what_is_busy_and_what_is_cold() {
    let lab = Lab::new();
    let profile = record(&lab, &OPTIONS, &[]);
    let context = |site| profile.context_of(site);

    let untouched = context("site_untouched");
    assert_eq!((untouched.class.as_str(), untouched.accesses), ("cold", Some(0)));
    for site in ["site_only_written_out", "site_only_read_into", "site_only_scattered_into"] {
        assert_ne!(context(site).class, "cold", "{site}");
    }
    for site in ["site_in_a_later_thread", "site_record", "site_before_reuse"] {
        assert_eq!(context(site).class, "not_cold", "{site}");
    }

    let fields = context("site_record").histogram.as_ref().unwrap();
    assert_eq!(fields.len(), 16);
    assert!(share(fields, |field| field == 3 || field == 12) >= 0.85, "{fields:?}");
    let halves = context("site_first_half").coarse_histogram.as_ref().unwrap();
    assert!(share(halves, |part| part < halves.len() / 2) > 0.99, "{halves:?}");
    assert_eq!(context("site_after_reuse").histogram, Some(vec![0; 512]));

    let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
    let cold = text.split_once("Most cold bytes").expect(&text).1;
    assert!(cold.lines().take(4).any(|line| line.contains("site_untouched")), "{text}");
    assert!(text.contains('█'), "{text}");
}

#[test]
fn time_in_probes_does_not_count_as_accesses() {
    let profile = record(&Lab::new(), &OPTIONS, &[]);
    // Both phases take the same CPU time.
    let ticks = |site| profile.context_of(site).evidence.as_ref().unwrap().ticks;
    assert!(5 * ticks("site_short_lived") < ticks("site_before_reuse"), "{profile:#?}");
}

#[test]
fn threads_that_end_before_their_first_tick_rule_out_cold() {
    // Nothing touches the block in either run, so only the threads can change its class.
    for (brief_threads, class) in [("0", "cold"), ("2000", "unknown")] {
        let profile = record(&Lab::new(), &OPTIONS, &[brief_threads]);
        let untouched = profile.context_of("site_untouched");
        assert_eq!((&*untouched.class, untouched.accesses), (class, Some(0)), "{untouched:#?}");
    }
}

#[test]
fn without_ticks_nothing_is_measured_or_cold() {
    let profile = record(&Lab::new(), &["--access-hz", "0", "--cold-lifetime", "0"], &[]);
    // With ticks, this context is cold.
    assert_eq!(profile.context_of("site_untouched").class, "unknown");
    for context in &profile.contexts {
        assert_eq!((context.accesses, &context.histogram), (None, &None));
        assert_eq!(context.class, "unknown");
    }
}

#[test]
fn the_report_says_what_would_classify_an_unknown_context() {
    let lab = Lab::new();
    record(&lab, &["--cold-lifetime", "0s"], &[]);
    let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
    assert!(text.contains("unknown: cold after") && text.contains("with --access-hz"), "{text}");
}

#[test]
fn raw_4_and_5_carry_the_histograms() {
    for version in ["4", "5"] {
        let lab = Lab::new();
        record(&lab, &["--raw-version", version], &[]);
        let file = lab.output_file(".memprofraw");
        let profile = raw::read(&std::fs::read(&file).unwrap()).unwrap();
        let record = profile.contexts().find(|context| context.mib.max_size == 128).unwrap();
        assert!(share(record.histogram, |field| field == 3 || field == 12) >= 0.85);

        let mut show = Command::new("llvm-profdata-22");
        show.args(["show", "--memory", "--profiled-binary"]).arg(lab.path("accesses")).arg(&file);
        let values: Vec<_> = record.histogram.iter().map(u64::to_string).collect();
        let expected = format!("AccessHistogramValues: {}", values.join(" "));
        assert!(run(&mut show).stdout.contains(&expected), "no {expected:?} in version {version}");
    }
}

#[test]
fn blocks_beside_busy_ones_and_in_the_registers_of_system_calls_get_no_ticks() {
    let lab = Lab::new();
    let program = Command::new(lab.build("gcc", "untouched.c"));
    let profile = lab.run_recording(&mut lab.record_command(&OPTIONS, &program)).profile;
    let evidence = |site| profile.context_of(site).evidence.as_ref().unwrap();
    for site in ["site_node", "site_array", "site_gathered"] {
        assert!(evidence(site).ticks > 20, "{site}: {:?}", evidence(site));
    }
    // A register holds each block for a moment when it is allocated.
    for site in ["site_after_node", "site_before_array"] {
        assert!(evidence(site).ticks < 5, "{site}: {:?}", evidence(site));
    }
    assert_eq!(evidence("site_left_over").kernel_ticks, 0);
    assert!(evidence("site_gathered").kernel_ticks > 20);
}
