//! Draws `top`'s screen: a heading, a table of functions, a table of processes, and a line of keys.

use super::state::{Column, State, TableRow};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Cell, Paragraph, Row, Table};

/// The heading and the width of each column, in the order of [`Column::ALL`].
const HEADINGS: [&str; 4] = ["Own", "Total", "Own time", "Total time"];
const WIDTHS: [u16; 4] = [7, 7, 10, 11];
const KEYS: &str = "1-4 sort   p pause   r reset   q quit";

pub(super) fn draw(state: &State, frame: &mut Frame) {
    let shown = state.shown();
    let heights =
        [Constraint::Length(4), Constraint::Fill(3), Constraint::Length(1), Constraint::Fill(2), Constraint::Length(1)];
    let [head, functions, _, processes, foot] = Layout::vertical(heights).areas(frame.area());
    let of_a_core = |time: u64| format!("{:.1}%", 100.0 * time as f64 / shown.interval.as_nanos().max(1) as f64);
    let lines = vec![
        Line::from(vec![
            state.subject.clone().bold(),
            if state.paused.is_some() { "  PAUSED".yellow() } else { "".into() },
        ]),
        Line::from(format!("CPU {} of a core: {}", of_a_core(shown.latest.total), shown.latest.shares_text())),
        Line::from(format!("{} samples: {} lost, {} cut short", shown.samples, shown.lost, shown.cut_short)),
        Line::from(state.messages.last().cloned().unwrap_or_default()).dim(),
    ];
    frame.render_widget(Paragraph::new(lines), head);

    let tables = [
        ("Function", functions, state.rows(&shown.latest.functions, &shown.functions)),
        ("Process", processes, state.rows(&shown.latest.processes, &shown.processes)),
    ];
    for (title, area, rows) in tables {
        let number = |text: String| Cell::from(Line::from(text).right_aligned());
        let heading = |column: Column| {
            number(format!("{}{}", HEADINGS[column as usize], if column == state.sort_column { "▼" } else { "" }))
        };
        let header =
            Row::new(Column::ALL.map(heading).into_iter().chain([title.into()])).style(Style::new().reversed());
        let rows = rows.into_iter().take(area.height.into()).map(|TableRow { name, nanoseconds }| {
            let [own, total, own_time, total_time] = nanoseconds;
            let seconds = |time: u64| format!("{:.2} s", time as f64 / 1e9);
            let figures = [of_a_core(own), of_a_core(total), seconds(own_time), seconds(total_time)];
            Row::new(figures.map(number).into_iter().chain([name.into()]))
        });
        let widths = WIDTHS.map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
        frame.render_widget(Table::new(rows, widths).header(header).column_spacing(2), area);
    }
    frame.render_widget(Line::from(KEYS).dim(), foot);
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_profile::{Kind, Profile, Ranking};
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
            terminal.draw(|frame| draw(state, frame)).unwrap();
            terminal.backend().to_string()
        };
        state.update(Ranking::of(&profile, false), Duration::from_millis(100), &profile);
        let by_own = screen(&state);
        state.toggle_pause();
        state.sort_column = Column::TotalTime;
        state.update(Ranking::of(&profile, false), Duration::from_millis(50), &profile);
        insta::assert_snapshot!(by_own + &screen(&state));
    }
}
