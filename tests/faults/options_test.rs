//! A mistake on the fault run's command line must not pass for a run that found nothing.
#![expect(dead_code, reason = "the run uses the rest")]

mod options;
mod paths;

fn chosen(line: &str) -> Result<Vec<&'static str>, String> {
    let options = options::Options::parse(line.split(' ').map(str::to_owned))?;
    Ok(options.paths.iter().map(|(_, path)| path.name).collect())
}

#[test]
fn a_name_picks_the_paths_that_contain_it() {
    assert_eq!(chosen("--seed 2 tcp zmq").unwrap(), ["loopback/tcp", "namespaces/tcp", "namespaces/zmq"]);
}

#[test]
fn a_mistyped_path_or_option_is_refused() {
    for (line, expected) in [
        ("tpc", r#"no path has "tpc" in its name; here there are loopback/shm, "#),
        ("tcp zqm", r#"no path has "zqm""#),
        ("verbs", r#"no path has "verbs""#),
        ("--fault 1000", "there is no option --fault"),
        ("--faults many", "--faults takes a whole number"),
    ] {
        let problem = chosen(line).unwrap_err();
        assert!(problem.starts_with(expected), "{problem}");
    }
}
