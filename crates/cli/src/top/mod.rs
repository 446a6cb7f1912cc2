//! `beamsight top`: a live view of the hottest functions and processes, in the terminal.

mod screen;
mod state;

use crate::console::{Outcome, say};
use crate::launch::Streams;
use crate::session::Session;
use crate::targets::{Rate, Targets};
use beamsight_engine::census::Census;
use beamsight_engine::recorder::{Mode, Recorder};
use beamsight_engine::registry::Registry;
use beamsight_profile::Origin;
use foldhash::HashMap;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use state::{Column, State};
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that a key press waits to be handled.
const KEY_POLL_INTERVAL: Duration = Duration::from_millis(50);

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
    let mut session =
        Session::start(&targets.resolve(registry)?, registry, Mode::Cpu(rate.frequency), rate.sampler, Streams::None)?;
    session.recorder.profile.keeps_timeline = false;
    let mut state = State::new(session.subject.clone());
    let result =
        ratatui::try_init().map_err(Into::into).and_then(|mut terminal| show(&mut session, &mut state, &mut terminal));
    let _ = ratatui::try_restore();
    state.messages.iter().for_each(say);
    let (_, finished) = session.finish();
    let status = finished.exit_status();
    if matches!(status, Ok(status) if status != ExitCode::SUCCESS) {
        say("The command failed. `beamsight record` shows its output");
    }
    result.and(status)
}

/// Samples, draws and handles keys, until the user quits or the session ends.
fn show(session: &mut Session, state: &mut State, terminal: &mut DefaultTerminal) -> Outcome {
    let mut refreshed_at = Instant::now();
    let mut needs_redraw = true;
    let mut censuses = HashMap::<u64, Option<Census>>::default();
    loop {
        if needs_redraw {
            needs_redraw = false;
            terminal.draw(|frame| screen::draw(state, &session.recorder.profile.frames, frame))?;
        }
        let is_sweeping = censuses.values().flatten().any(Census::is_sweeping);
        let goes_on = session.poll(if is_sweeping { Duration::ZERO } else { KEY_POLL_INTERVAL })?;
        state.add_messages(session.recorder.take_messages());
        if !goes_on {
            return Ok(());
        }
        needs_redraw |= sweep(&mut session.recorder, &mut censuses, state);
        // The time before a command's first VM was attached is no part of the first figures.
        let interval = refreshed_at.elapsed().min(session.elapsed());
        if interval >= REFRESH_INTERVAL {
            session.recorder.update_losses();
            let profile = session.recorder.profile.take();
            state.update(&profile, interval, session.recorder.attached > 1);
            refreshed_at = Instant::now();
            needs_redraw = true;
        }
        while event::poll(Duration::ZERO)? {
            needs_redraw = true;
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('p' | ' ') => state.toggle_pause(),
                KeyCode::Char('r') => state.reset(),
                KeyCode::Char(digit @ '1'..='7') => state.sort_column = Column::ALL[digit as usize - '1' as usize],
                KeyCode::Down | KeyCode::Char('j') => state.move_selection(1),
                KeyCode::Up | KeyCode::Char('k') => state.move_selection(-1),
                _ => {}
            }
        }
    }
}

/// Lets the census of each VM do what is due. Returns whether any has completed a sweep. `censuses` is by the VMs' serial
/// numbers, with `None` for a VM whose processes cannot be listed.
fn sweep(recorder: &mut Recorder, censuses: &mut HashMap<u64, Option<Census>>, state: &mut State) -> bool {
    let is_attached = |serial: &u64| recorder.vms.iter().any(|vm| vm.serial == *serial);
    censuses.retain(|serial, _| is_attached(serial));
    state.live.sweeps.retain(|serial, _| is_attached(serial));
    let mut has_news = false;
    for vm in &mut recorder.vms {
        let census = censuses.entry(vm.serial).or_insert_with(|| Census::new(vm).ok());
        let Some(groups) = census.as_mut().and_then(|it| it.poll(vm, &mut recorder.profile.frames)) else { continue };
        let origin = Origin { os_process: vm.os_process.clone(), ..Origin::default() };
        let named =
            groups.into_iter().map(|(name, group)| (origin.qualified(&name, recorder.attached > 1).into(), group));
        state.live.sweeps.insert(vm.serial, named.collect());
        has_news = true;
    }
    has_news
}
