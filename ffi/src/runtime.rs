//! The one runtime of the process.

use std::sync::OnceLock;
use std::{fmt, io};

use tfwire::api::fork;
use tfwire::{Result, Runtime, Settings};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Reads the settings the first time that they are all good.
pub(crate) fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let settings = Settings::from_env()?;
    let _forks = fork::postpone();
    Ok(RUNTIME.get_or_init(|| {
        let logger = tracing_subscriber::fmt().with_max_level(settings.log).log_internal_errors(false);
        let _ = tracing::subscriber::set_global_default(
            logger.with_writer(|| Stderr).event_format(Line).finish(),
        );
        Runtime::new(settings)
    }))
}

/// Unlike the standard library's, it has no lock that a forked child could find held.
struct Stderr;

impl io::Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(io::stderr(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `tfwire WARN: message`
struct Line;

impl<S, F> FormatEvent<S, F> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        write!(writer, "tfwire {}: ", event.metadata().level())?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
