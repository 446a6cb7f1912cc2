//! Draws the board.

use super::board::{Board, Column};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Cell, Paragraph, Row, Table};

const HEADINGS: [&str; 4] = ["Own", "Total", "Own time", "Total time"];
const KEYS: &str = "1-4 sort   p pause   r reset   q quit";

pub(super) fn draw(board: &Board, frame: &mut Frame) {
    let shown = board.shown();
    let heights =
        [Constraint::Length(4), Constraint::Fill(3), Constraint::Length(1), Constraint::Fill(2), Constraint::Length(1)];
    let [head, functions, _, processes, foot] = Layout::vertical(heights).areas(frame.area());
    let of_a_core = |time: u64| format!("{:.1}%", 100.0 * time as f64 / shown.moment.as_nanos().max(1) as f64);
    let lines = vec![
        Line::from(vec![
            board.subject.clone().bold(),
            if board.paused.is_some() { "  PAUSED".yellow() } else { "".into() },
        ]),
        Line::from(format!("CPU {} of a core: {}", of_a_core(shown.now.total), shown.now.shares_text())),
        Line::from(format!("{} samples: {} lost, {} cut short", shown.samples, shown.lost, shown.cut_short)),
        Line::from(board.news.last().cloned().unwrap_or_default()).dim(),
    ];
    frame.render_widget(Paragraph::new(lines), head);

    let tables = [
        ("Function", functions, board.rows(&shown.now.functions, &shown.functions)),
        ("Process", processes, board.rows(&shown.now.processes, &shown.processes)),
    ];
    for (title, area, rows) in tables {
        let number = |text: String| Cell::from(Line::from(text).right_aligned());
        let heading = |column: Column| {
            number(format!("{}{}", HEADINGS[column as usize], if column == board.order { "▼" } else { "" }))
        };
        let header =
            Row::new(Column::ALL.map(heading).into_iter().chain([title.into()])).style(Style::new().reversed());
        let rows = rows.into_iter().take(area.height.into()).map(|(name, [own, total, own_time, total_time])| {
            let seconds = |time: u64| format!("{:.2} s", time as f64 / 1e9);
            let figures = [of_a_core(own), of_a_core(total), seconds(own_time), seconds(total_time)];
            Row::new(figures.map(number).into_iter().chain([name.into()]))
        });
        let widths = [7, 7, 10, 11].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
        frame.render_widget(Table::new(rows, widths).header(header).column_spacing(2), area);
    }
    frame.render_widget(Line::from(KEYS).dim(), foot);
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_profile::Profile;
    use beamsight_profile::{Kind, Ranking};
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
        let mut board = Board::new("OTP 27 (pid 7)".into());
        let screen = |board: &Board| {
            let mut terminal = Terminal::new(TestBackend::new(64, 14)).unwrap();
            terminal.draw(|frame| draw(board, frame)).unwrap();
            terminal.backend().to_string()
        };
        board.update(Ranking::of(&profile, false), Duration::from_millis(100), &profile);
        let by_own = screen(&board);
        board.toggle_pause();
        board.order = Column::TotalTime;
        board.update(Ranking::of(&profile, false), Duration::from_millis(50), &profile);
        insta::assert_snapshot!(by_own + &screen(&board));
    }
}
