//! The figures of one half, in Markdown.

use anyhow::{Result, ensure};

use super::compare::{Comparison, Pair, total_bytes};
use super::json::Members;
use super::programs::BusyFields;
use super::ranks;
use super::samples::Samples;
use super::stack::Call;
use super::table::{Scorecard, Table, Target};

const LISTED_MISSES: usize = 10;
const LISTED_CALLS: usize = 4;

pub fn print(comparisons: &[&Comparison], scorecard: &mut Scorecard) -> Result<()> {
    print_classes(comparisons, scorecard);
    print_ranks(comparisons, scorecard);
    for comparison in comparisons {
        if let Some(fields) = &comparison.program.busy_fields {
            print_busy_fields(comparison, fields, scorecard)?;
        }
    }
    print_contexts("False cold", comparisons, Pair::is_false_cold, usize::MAX);
    print_contexts("Cold, but not found", comparisons, Pair::is_missed, LISTED_MISSES);
    Ok(())
}

fn print_classes(comparisons: &[&Comparison], scorecard: &mut Scorecard) {
    let mut table = Table::new([
        "Program",
        "Seconds",
        "Contexts",
        "Long-lived MB",
        "Truly cold MB",
        "% of it found",
        "False cold bytes",
        "Bytes with no true count",
    ]);
    for comparison in comparisons {
        let is_long_lived = |pair: &Pair| pair.reported.lifetime >= comparison.thresholds.lifetime;
        let found = percent_found(&[comparison]);
        table.row([
            &comparison.program.name,
            &format!("{:.1}", comparison.seconds),
            &comparison.pairs.len(),
            &megabytes(comparison.bytes(is_long_lived)),
            &megabytes(comparison.bytes(|pair| pair.is_truly_cold)),
            &found.map_or("none to find".to_owned(), |percent| format!("{percent:.1}")),
            &comparison.bytes(Pair::is_false_cold),
            &total_bytes(&comparison.unpaired),
        ]);
    }
    println!("\n### Classes\n{table}");

    let false_cold = pooled_bytes(comparisons, Pair::is_false_cold);
    scorecard.judge("false cold bytes", false_cold, 0, Target::AtMost(0.0));
    let unpaired = comparisons.iter().flat_map(|comparison| &comparison.unpaired);
    let unchecked = total_bytes(unpaired.filter(|reported| reported.is_cold()));
    scorecard.judge("bytes called cold with no true count", unchecked, 0, Target::AtMost(0.0));

    let Some(pooled) = percent_found(comparisons) else {
        println!("\nNothing is truly cold, so there is no share found.");
        return;
    };
    let mut shares = Samples::default();
    comparisons.iter().filter_map(|c| percent_found(&[c])).for_each(|share| shares.push(share));
    scorecard.judge("% of cold bytes found, pooled", pooled, 1, Target::AtLeast(50.0));
    scorecard.judge("the same, against the aim", pooled, 1, Target::AtLeast(70.0));
    let median = shares.median();
    scorecard.judge("% of cold bytes found, median program", median, 1, Target::AtLeast(50.0));
}

fn pooled_bytes(comparisons: &[&Comparison], wanted: fn(&Pair) -> bool) -> f64 {
    comparisons.iter().map(|comparison| comparison.bytes(wanted)).sum()
}

fn percent_found(comparisons: &[&Comparison]) -> Option<f64> {
    let cold = pooled_bytes(comparisons, |pair| pair.is_truly_cold);
    (cold > 0.0).then(|| pooled_bytes(comparisons, Pair::is_found) / cold * 100.0)
}

fn print_ranks(comparisons: &[&Comparison], scorecard: &mut Scorecard) {
    let mut table = Table::new([
        "Program",
        "Rank correlation, all contexts",
        "Contexts estimated above 0",
        "% of true accesses in those",
        "Rank correlation among those",
    ]);
    let mut correlations = Samples::default();
    for comparison in comparisons {
        let all = comparison.pairs.iter().map(|p| (p.counted.accesses, p.reported.accesses));
        let seen = all.clone().filter(|&(_, estimate)| estimate > 0.0);
        let seen_share = seen.clone().fold(0.0, |sum, (truth, _)| sum + truth)
            / all.clone().map(|(truth, _)| truth).sum::<f64>();
        let correlation = ranks::correlation(all);
        correlations.push(correlation);
        table.row([
            &comparison.program.name,
            &format!("{correlation:.2}"),
            &seen.clone().count(),
            &format!("{:.1}", seen_share * 100.0),
            &format!("{:.2}", ranks::correlation(seen)),
        ]);
    }
    println!("\n### Accesses by context\n{table}");
    let figure = "rank correlation of all contexts, median program";
    scorecard.judge(figure, correlations.median(), 2, Target::AtLeast(0.85));
}

fn print_busy_fields(
    comparison: &Comparison,
    fields: &BusyFields,
    scorecard: &mut Scorecard,
) -> Result<()> {
    let BusyFields { allocated_in, indices } = fields;
    let (mut estimated, mut counted) = (Vec::new(), Vec::new());
    for Pair { reported, counted: truth, .. } in &comparison.pairs {
        if reported.stack.first().is_some_and(|leaf| leaf.function == *allocated_in) {
            estimated.push(reported.json.counts("histogram")?);
            counted.push(truth.histogram.clone());
        }
    }
    ensure!(!counted.is_empty(), "nothing was allocated in {allocated_in}");
    let percent = |histograms: &[Vec<u64>]| {
        let counters = histograms.iter().flat_map(|histogram| histogram.iter().enumerate());
        let busy = counters.filter(|(index, _)| indices.contains(index)).map(|(_, count)| count);
        busy.sum::<u64>() as f64 / histograms.iter().flatten().sum::<u64>().max(1) as f64 * 100.0
    };
    let (estimated, counted) = (percent(&estimated), percent(&counted));
    println!(
        "\nIn {}, the two busy fields hold {estimated:.1}% of the histogram, and {counted:.1}% of \
         the true accesses.",
        comparison.program.name
    );
    scorecard.judge("% of the histogram in two busy fields", estimated, 1, Target::AtLeast(85.0));
    Ok(())
}

fn print_contexts(
    title: &str,
    comparisons: &[&Comparison],
    wanted: fn(&Pair) -> bool,
    most: usize,
) {
    let pairs = comparisons.iter().flat_map(|c| c.pairs.iter().map(move |pair| (c, pair)));
    let mut pairs: Vec<_> = pairs.filter(|(_, pair)| wanted(pair)).collect();
    if pairs.is_empty() {
        println!("\n### {title}\n\nNone.");
        return;
    }
    pairs.sort_by(|(_, a), (_, b)| b.reported.bytes.total_cmp(&a.reported.bytes));
    let mut table =
        Table::new(["Program", "Context", "MB", "True density / threshold", "Class", "Evidence"]);
    for (comparison, Pair { reported, true_density, .. }) in pairs.iter().take(most) {
        let calls: Vec<_> = reported.stack.iter().take(LISTED_CALLS).map(Call::label).collect();
        table.row([
            &comparison.program.name,
            &format!("`{}`", calls.join(" < ")),
            &megabytes(reported.bytes),
            &format!("{:.3}", true_density / comparison.thresholds.density),
            &reported.class,
            &format!("`{}`", reported.json["evidence"]),
        ]);
    }
    println!("\n### {title}\n\nThe largest {} of {}.\n{table}", most.min(pairs.len()), pairs.len());
}

fn megabytes(bytes: f64) -> String {
    format!("{:.2}", bytes / 1e6)
}
