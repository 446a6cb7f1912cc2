//! `beamsight top`

mod board;
mod screen;

use crate::console::{Outcome, say};
use crate::launch::Streams;
use crate::session::{Rate, Session, Targets};
use beamsight_engine::recorder::Mode;
use beamsight_engine::registry::Registry;
use beamsight_profile::Ranking;
use board::{Board, Column};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

const REFRESH: Duration = Duration::from_secs(1);
const KEY_DELAY: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    rate: Rate,
}

pub(crate) fn run(Arguments { targets, rate }: Arguments, registry: &Registry) -> Outcome<ExitCode> {
    if !std::io::stdout().is_terminal() {
        return Err("top needs a terminal: `beamsight record` ends with the same figures as text".into());
    }
    let mut session = Session::start(&targets, registry, Mode::Cpu(rate.frequency), Streams::None)?;
    session.recorder.profile.keeps_timeline = false;
    let mut board = Board::new(session.subject.clone());
    let result =
        ratatui::try_init().map_err(Into::into).and_then(|mut terminal| show(&mut session, &mut board, &mut terminal));
    let _ = ratatui::try_restore();
    board.news.iter().for_each(say);
    let status = session.finish().1.settle();
    if matches!(status, Ok(status) if status != ExitCode::SUCCESS) {
        say("The command failed. `beamsight record` shows its output");
    }
    result.and(status)
}

fn show(session: &mut Session, board: &mut Board, terminal: &mut DefaultTerminal) -> Outcome {
    let (mut refreshed, mut is_stale) = (Instant::now(), true);
    loop {
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| screen::draw(board, frame))?;
        }
        let goes_on = session.poll(KEY_DELAY)?;
        board.tell(session.recorder.take_messages());
        if !goes_on {
            return Ok(());
        }
        // The time before a command's first VM was attached is no part of the first figures.
        let moment = refreshed.elapsed().min(session.elapsed());
        if moment >= REFRESH {
            session.recorder.count_lost();
            let profile = session.recorder.profile.take();
            board.update(Ranking::of(&profile, session.recorder.attached > 1), moment, &profile);
            (refreshed, is_stale) = (Instant::now(), true);
        }
        while event::poll(Duration::ZERO)? {
            is_stale = true;
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('p' | ' ') => board.toggle_pause(),
                KeyCode::Char('r') => board.reset(),
                KeyCode::Char(digit @ '1'..='4') => board.order = Column::ALL[digit as usize - '1' as usize],
                _ => {}
            }
        }
    }
}
