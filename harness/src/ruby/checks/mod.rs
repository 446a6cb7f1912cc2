pub(crate) fn run(_: &crate::checks::Job<super::Ruby>, _: &mut crate::checks::Outcome) -> anyhow::Result<()> { anyhow::bail!("") }
