//! Draws `top`'s screen: a heading, a table of functions, a table of processes, and a line of keys. While a process is
//! selected, its stack takes the place of the functions.

use super::state::{Column, Detail, State, TableRow};
use beamsight_profile::Frames;
use indicatif::HumanBytes;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Cell, Paragraph, Row, Table};

/// The heading and the width of each column, in the order of [`Column::ALL`].
const HEADINGS: [&str; 7] = ["Own", "Total", "Own time", "Total time", "Queue", "Memory", "Callers"];
const WIDTHS: [u16; 7] = [7, 7, 10, 11, 8, 11, 8];
/// On a narrower screen, the table of processes has a sum of time only while it is sorted by that.
const WIDE: u16 = 110;
const KEYS: &str = "1-7 sort   ↑↓ select a process   p pause   r reset   q quit";

/// `frames` has the frames of the recording.
pub(super) fn draw(state: &State, frames: &Frames, frame: &mut Frame) {
    let shown = state.shown();
    let heights =
        [Constraint::Length(4), Constraint::Fill(3), Constraint::Length(1), Constraint::Fill(2), Constraint::Length(1)];
    let [head, functions, _, processes, foot] = Layout::vertical(heights).areas(frame.area());
    let lines = vec![
        Line::from(vec![
            state.subject.clone().bold(),
            if state.paused.is_some() { "  PAUSED".yellow() } else { "".into() },
        ]),
        Line::from(format!("CPU {} of a core: {}", of_a_core(state, shown.latest.total), shown.latest.shares_text())),
        Line::from(format!("{} samples: {} lost, {} cut short", shown.samples, shown.lost, shown.cut_short)),
        Line::from(state.messages.last().cloned().unwrap_or_default()).dim(),
    ];
    frame.render_widget(Paragraph::new(lines), head);

    if let Some(Detail { heading, stack }) = state.detail(frames) {
        let lines =
            [Line::from(heading).reversed()].into_iter().chain(stack.into_iter().map(|it| format!("  {it}").into()));
        frame.render_widget(Paragraph::new(Vec::from_iter(lines)), functions);
    } else {
        frame
            .render_widget(table(state, "Function", Column::OF_FUNCTIONS, state.function_rows(), functions), functions);
    }
    let rows = state.process_rows();
    let has_queues = rows.iter().any(|row| row.values[Column::Queue as usize].is_some());
    let is_shown = |column: &Column| match column {
        Column::Queue | Column::Memory | Column::Callers => has_queues,
        Column::OwnTime | Column::TotalTime => !has_queues || processes.width >= WIDE || *column == state.sort_column,
        Column::OwnNow | Column::TotalNow => true,
    };
    let columns = Vec::from_iter(Column::ALL.into_iter().filter(is_shown));
    frame.render_widget(table(state, "Process", &columns, rows, processes), processes);
    frame.render_widget(Line::from(KEYS).dim(), foot);
}

fn of_a_core(state: &State, time_ns: u64) -> String {
    format!("{:.1}%", 100.0 * time_ns as f64 / state.shown().interval.as_nanos().max(1) as f64)
}

/// As many of `rows` as fit in `area`, scrolled so that the selected one is among them.
fn table<'a>(state: &State, title: &'a str, columns: &[Column], rows: Vec<TableRow<'a>>, area: Rect) -> Table<'a> {
    let number = |text: String| Cell::from(Line::from(text).right_aligned());
    let heading = |&column: &Column| {
        number(format!("{}{}", HEADINGS[column as usize], if column == state.sort_column { "▼" } else { "" }))
    };
    let header = Row::new(columns.iter().map(heading).chain([title.into()])).style(Style::new().reversed());
    let is_selected = |row: &TableRow| Some(row.name) == state.selected.as_ref();
    let room = usize::from(area.height.saturating_sub(1));
    let hidden = rows.iter().position(is_selected).map_or(0, |index| (index + 1).saturating_sub(room));
    let rows = rows.into_iter().skip(hidden).take(room).map(|row| {
        let text = |&column: &Column| match (column, row.values[column as usize]) {
            (_, None) => String::new(),
            (Column::OwnNow | Column::TotalNow, Some(time_ns)) => of_a_core(state, time_ns),
            (Column::OwnTime | Column::TotalTime, Some(time_ns)) => format!("{:.2} s", time_ns as f64 / 1e9),
            (Column::Memory, Some(bytes)) => HumanBytes(bytes).to_string(),
            (Column::Queue | Column::Callers, Some(count)) => count.to_string(),
        };
        let cells = Row::new(columns.iter().map(text).map(number).chain([Cell::from(&**row.name)]));
        if is_selected(&row) { cells.bold().underlined() } else { cells }
    });
    let widths = columns.iter().map(|&column| Constraint::Length(WIDTHS[column as usize])).chain([Constraint::Fill(1)]);
    Table::new(rows, widths).header(header).column_spacing(2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_engine::census::Group;
    use beamsight_profile::{Kind, Profile};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use std::time::Duration;

    #[test]
    fn rows_follow_the_order_and_stand_still_in_a_pause() {
        let mut profile = Profile::default();
        let [run, add] = ["m:run/0", "m:add/2"].map(|name| profile.frames.named(Kind::function("erlang"), name));
        let gc = profile.frames.named(Kind::Collection, "[gc]");
        [(&[run][..], "tax"), (&[run, add], "cart"), (&[run, add, gc], "cart")]
            .into_iter()
            .for_each(|(stack, process)| profile.add_named(stack, Some(process)));
        let mut state = State::new("OTP 27 (pid 7)".into());
        let screen = |state: &State| {
            let mut terminal = Terminal::new(TestBackend::new(64, 14)).unwrap();
            terminal.draw(|frame| draw(state, &profile.frames, frame)).unwrap();
            terminal.backend().to_string()
        };
        state.update(&profile, Duration::from_millis(100), false);
        let by_own = screen(&state);
        state.toggle_pause();
        state.sort_column = Column::TotalTime;
        state.update(&profile, Duration::from_millis(50), false);
        let paused = screen(&state);

        let mut pool = Group::default();
        (pool.count, pool.message_queue_len, pool.memory, pool.callers) = (2, Some(40), Some(5 << 20), 39);
        (pool.example.pid, pool.example.state) = (Some("<0.9.0>".into()), "waiting");
        (pool.example.stack, pool.example.waiting_on) = (Some([run, add].into()), Some("tax".into()));
        state.live.sweeps.insert(0, [("pool".into(), pool)].into_iter().collect());
        state.toggle_pause();
        state.sort_column = Column::Callers;
        state.move_selection(1);
        insta::assert_snapshot!([by_own, paused, screen(&state)].concat());
    }
}
