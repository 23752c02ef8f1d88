//! Draws the screen: a header, a table, the stack under the cursor, and the key bindings.

use profiler_profile::report::reading::{Entry, Heap, Site, Stack};
use profiler_profile::report::{Measure, truncation_note};
use profiler_profile::terminal::wording::{bytes, counted, escaped, shortened};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState};

use super::state::{Rows, State, process_amount};
use crate::daemon::status::Process;

const KEYS: &str = "↑↓ move  Enter open  Esc back  s sort  Space pause  q quit";
const UNKNOWN: &str = "-";

/// A screen narrower than this shows only [`NARROW_MEASURES`] and the measure that it is sorted by.
const WIDE: u16 = 120;
const NARROW_MEASURES: [Measure; 2] = [Measure::Live, Measure::Count];

pub fn draw(frame: &mut Frame, state: &mut State) {
    let rows = state.rows();
    let header = header(state, &rows);
    let stack_share = if matches!(rows, Rows::Processes(_)) { 0 } else { 2 };
    let heights = [
        Constraint::Length(header.len() as u16 + 1),
        Constraint::Fill(3),
        Constraint::Fill(stack_share),
        Constraint::Length(1),
    ];
    let [top, middle, below, bottom] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget(Paragraph::new(header), top);
    frame.render_widget(Line::from(KEYS).dim(), bottom);

    let mut measures = state.measures().to_vec();
    if middle.width < WIDE {
        measures.retain(|it| NARROW_MEASURES.contains(it) || *it == state.order());
    }
    let list = List { state, measures, area: middle, cursor: state.cursor_among(&rows) };
    match (&rows, &state.heap) {
        (Rows::Processes(processes), _) => list.processes(frame, processes),
        (Rows::Sites(sites), Some(heap)) => {
            list.entries(frame, "site", sites, |site| (&site.entry, site.name.clone()));
            if let Some(site) = sites.get(list.cursor) {
                let largest = state.ranked(&site.stacks, |stack| &stack.entry)[0];
                let count = site.stacks.len();
                let of =
                    if count > 1 { format!("largest of {count} stacks: ") } else { String::new() };
                draw_stack(frame, below, heap, largest, &of);
            }
        }
        (Rows::Stacks(_, stacks), Some(heap)) => {
            list.entries(frame, "called from", stacks, |stack| {
                (&stack.entry, callers(heap, stack))
            });
            draw_stack(frame, below, heap, stacks[list.cursor], "");
        }
        (_, None) => frame.render_widget("reading its heap and its symbols…", middle),
    }
    state.page = visible_rows(middle);
}

fn header<'a>(state: &State, rows: &Rows) -> Vec<Line<'a>> {
    let paused = if state.is_paused { " PAUSED " } else { "" };
    let source = format!("  {}  ", state.source);
    let mut lines =
        vec![Line::from_iter(["memprofd top".bold(), source.into(), paused.reversed()])];
    if let Rows::Processes(processes) = rows {
        lines.push(format!("processes: {}", processes.len()).into());
    }
    if let Some(heap) = &state.heap {
        let now = watched(state).map_or(String::new(), |process| format!("[{}] ", process.state));
        lines.push(Line::from_iter([now.cyan(), heap.title.clone().bold()]));
        let style = |warns| if warns { Style::new().yellow() } else { Style::new() };
        lines.extend(
            heap.facts.iter().map(|fact| Line::styled(fact.text.clone(), style(fact.warns))),
        );
    }
    if let Rows::Stacks(Site { name, .. }, _) = rows {
        lines.push(format!("stacks of {name}").bold().into());
    }
    lines.extend(
        state.error.iter().map(|why| format!("not up to date: {}", escaped(why)).red().into()),
    );
    lines
}

fn watched(state: &State) -> Option<&Process> {
    state.processes.iter().find(|process| Some(process.pid) == state.watched())
}

fn visible_rows(area: Rect) -> usize {
    usize::from(area.height).saturating_sub(1).max(1)
}

struct List<'a> {
    state: &'a State,
    measures: Vec<Measure>,
    area: Rect,
    cursor: usize,
}

impl List<'_> {
    fn processes(&self, frame: &mut Frame, processes: &[&Process]) {
        let percent = |share: Option<f64>| cell(share.map(|it| format!("{:.1}%", 100.0 * it)));
        let columns = [("resident", 10), ("coverage", 8), ("overhead", 8)];
        self.draw(frame, &columns, "process", processes, |process| {
            let amounts = self
                .measures
                .iter()
                .map(|&it| cell(process_amount(process, it).map(|n| it.cell(n))));
            let others = [
                cell(process.resident_bytes.map(bytes)),
                percent(process.coverage),
                percent(process.overhead),
            ];
            let unit = escaped(process.unit.as_deref().unwrap_or_default());
            let name =
                format!("{} {} [{}] {unit}", process.pid, escaped(&process.comm), process.state);
            amounts.chain(others).chain([name.into()]).collect()
        });
    }

    fn entries<T>(
        &self,
        frame: &mut Frame,
        heading: &str,
        rows: &[&T],
        show: impl Fn(&T) -> (&Entry, String),
    ) {
        // While the probes are detached, frees are missed, so the live and mapped bytes are unknown.
        let is_detached =
            watched(self.state).is_some_and(|it| it.windows.is_some() && it.live_bytes.is_none());
        self.draw(frame, &[("growth", 12)], heading, rows, |row| {
            let (entry, name) = show(row);
            let amount = |&it: &Measure| {
                cell(
                    (!is_detached || !matches!(it, Measure::Live | Measure::Mapped))
                        .then(|| it.cell(entry.amounts[it])),
                )
            };
            let growth =
                entry.growth.map_or(String::new(), |rate| format!("+{}/s", bytes(rate as u64)));
            self.measures
                .iter()
                .map(amount)
                .chain([cell(Some(growth)).red().bold(), name.into()])
                .collect()
        });
    }

    /// Draws a table of the measures, then `columns` with their widths, then the name. Only the
    /// visible rows are formatted.
    fn draw<T>(
        &self,
        frame: &mut Frame,
        columns: &[(&str, usize)],
        name: &str,
        rows: &[&T],
        cells: impl Fn(&T) -> Vec<Line<'static>>,
    ) {
        let mark = |measure| if measure == self.state.order() { "▾" } else { "" };
        let headings = self.measures.iter().map(|&it| format!("{}{}", mark(it), it.heading()));
        let headings = headings.chain(columns.iter().map(|it| it.0.to_owned())).map(Some).map(cell);
        let widths = self.measures.iter().map(|it| it.column_width());
        let widths =
            widths.chain(columns.iter().map(|it| it.1)).map(|it| Constraint::Length(it as u16));

        let room = visible_rows(self.area);
        let page = rows.iter().skip(self.cursor / room * room).take(room);
        let table =
            Table::new(page.map(|row| Row::new(cells(row))), widths.chain([Constraint::Fill(1)]))
                .header(Row::new(headings.chain([name.to_owned().into()])).bold().underlined())
                .highlight_symbol(">")
                .row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(
            table,
            self.area,
            &mut TableState::new().with_selected(self.cursor % room),
        );
    }
}

fn cell(text: Option<String>) -> Line<'static> {
    Line::from(text.unwrap_or_else(|| UNKNOWN.to_owned())).right_aligned()
}

/// Lists the functions that called the site, innermost first.
fn callers(heap: &Heap, stack: &Stack) -> String {
    let above = stack.calls.iter().skip_while(|&&call| !heap.calls.get(call).is_site).skip(1);
    Vec::from_iter(above.take(8).map(|&call| shortened(&heap.calls.get(call).name()))).join(" ← ")
}

fn draw_stack(frame: &mut Frame, area: Rect, heap: &Heap, stack: &Stack, prefix: &str) {
    let mut calls = Vec::from_iter(stack.calls.iter().map(|&call| heap.calls.get(call)));
    let room = visible_rows(area);
    // If the stack does not fit, the frames below its site are hidden first.
    let site = calls.iter().position(|call| call.is_site).unwrap_or(0);
    let hidden = site.min(calls.len().saturating_sub(room - 1));
    calls.drain(..hidden);

    let note = (hidden > 0).then(|| format!("… {}", counted(hidden as u64, "library frame")).dim());
    let mut lines = Vec::from_iter(note);
    lines.extend(calls.iter().zip(hidden..).map(|(call, depth)| {
        let whole = call.to_string();
        let text = if whole.chars().count() <= area.width.into() { whole } else { call.brief() };
        if call.is_standard || depth < site { text.dim() } else { text.into() }
    }));
    lines.extend(stack.truncation.map(|it| format!("… {}", truncation_note(it)).yellow()));
    if lines.len() > room {
        lines[room - 1] = format!("… {} more", lines.len() + 1 - room).dim();
    }
    let block = Block::new().borders(Borders::TOP).title(format!("─ {prefix}{} ", stack.blocks));
    frame.render_widget(Paragraph::new(Text::from_iter(lines)).block(block), area);
}
