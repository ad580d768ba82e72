//! `TF_CONFIG`, read as TensorFlow reads it. TensorFlow ignores a misspelt key, and this does not.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use tfwire::Settings;
use tfwire::address::parse_host_and_port;

use super::{FirstHost, Found, Hints, Problem};

type Object = Map<String, Value>;
type Result<T> = std::result::Result<T, Problem>;

/// The jobs whose tasks are ranks, in the order of the ranks.
const JOBS: [&str; 3] = ["chief", "master", "worker"];

pub(super) fn read(settings: &Settings) -> Found {
    let Some(text) = settings.variable("TF_CONFIG") else { return Ok(None) };
    let mut found = parse(text.trim_start_matches('\u{feff}')).map_err(|why| format!("TF_CONFIG: {why}"))?;
    if let Some(hints) = &mut found {
        // Then `tfwire run` has written it.
        if settings.variable("TFWIRE_LAUNCHER_PID").is_some() {
            hints.is_alone = true;
            hints.addresses.clear();
        }
    }
    Ok(found)
}

fn parse(text: &str) -> Found {
    let config: Object = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
    let (cluster, task) = (object(&config, "cluster")?, object(&config, "task")?);
    let transport = transport(&config)?;
    let job =
        get(&task, "type")?.map(|job| job.as_str().ok_or("the task's type is not a string")).transpose()?;
    let index = get(&task, "index")?.map(whole_number).transpose()?;
    if job == Some("evaluator") {
        return Ok(Some(Hints { size: 1, is_alone: true, ..Hints::default() }));
    }
    if cluster.is_empty() {
        return if index > Some(0) { Err("it has a task's index but no cluster".into()) } else { Ok(None) };
    }

    let mut ranks = Vec::new();
    for job in JOBS {
        if let Some(tasks) = get(&cluster, job)? {
            ranks.extend(addresses(job, tasks)?.into_iter().map(|(index, address)| (job, index, address)));
        }
    }
    let (job, index) = match (job, index) {
        (Some(job), Some(index)) => (job, index),
        _ if task.is_empty() => return Err("it has a cluster but no task".into()),
        _ => return Err("its task needs a \"type\" and an \"index\"".into()),
    };
    let rank = ranks.iter().position(|it| (it.0, it.1) == (job, index));
    let rank = rank.ok_or_else(|| format!("{job} {index} is not among its chief and workers"))?;
    let (first_host, first_port) = host_and_port(ranks[0].2)?;
    Ok(Some(Hints {
        rank,
        size: ranks.len(),
        job: format!("{ranks:?}"),
        first_host: FirstHost::Named(first_host),
        first_port,
        own_host: Some(host_and_port(ranks[rank].2)?.0),
        transport,
        addresses: (0..).zip(&ranks).filter_map(|(rank, it)| Some((rank, with_port(it.2)?))).collect(),
        is_alone: false,
    }))
}

/// A key that is null or missing has no value. If a similar one is there instead, that is a misspelling.
fn get<'a>(object: &'a Object, key: &str) -> Result<Option<&'a Value>> {
    if let Some(value) = object.get(key) {
        return Ok(Some(value).filter(|value| !value.is_null()));
    }
    let letters = |text: &str| text.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    let is_similar = |other: &&String| {
        let distance = strsim::damerau_levenshtein(&letters(other), &letters(key));
        distance <= 1 + key.len() / 7 || (key == "rpc_layer" && letters(other) == "protocol")
    };
    match object.keys().find(is_similar) {
        Some(other) => Err(format!("TensorFlow knows no key {other:?}; did you mean {key:?}?")),
        None => Ok(None),
    }
}

fn object(config: &Object, key: &str) -> Result<Object> {
    match get(config, key)? {
        None => Ok(Object::new()),
        Some(Value::Object(object)) => Ok(object.clone()),
        Some(other) => Err(format!("{key:?} must be an object, and not {other}")),
    }
}

/// The transport that the protocol names, if it names one. The endpoint knows whether that exists.
fn transport(config: &Object) -> Result<Option<String>> {
    let Some(layer) = get(config, "rpc_layer")? else { return Ok(None) };
    match layer.as_str().map(|name| name.trim().to_lowercase()).as_deref() {
        Some("" | "grpc" | "grpc+wire") => Ok(None),
        Some(name) if name.starts_with("grpc+") => Ok(Some(name["grpc+".len()..].to_owned())),
        _ => Err(format!(
            "{layer} is no protocol; expected \"grpc+wire\", \"grpc\" or one such as \"grpc+tcp\""
        )),
    }
}

/// A job's tasks are a list, or an object by index.
fn addresses<'a>(job: &str, tasks: &'a Value) -> Result<BTreeMap<usize, &'a str>> {
    let address =
        |task: &'a Value| task.as_str().ok_or(format!("{task}, a task of {job:?}, is not an address"));
    match tasks {
        Value::Array(tasks) => (0..).zip(tasks).map(|(index, task)| Ok((index, address(task)?))).collect(),
        Value::Object(tasks) => tasks
            .iter()
            .map(|(index, task)| Ok((whole_number(&index.as_str().into())?, address(task)?)))
            .collect(),
        _ => Err(format!("the job {job:?} must be a list of addresses, and not {tasks}")),
    }
}

/// Some operators write it as a string.
fn whole_number(value: &Value) -> Result<usize> {
    let number = value.as_str().map_or(value.as_f64(), |text| text.trim().parse().ok());
    let number = number.filter(|number| *number >= 0.0 && number.fract() == 0.0);
    number.map(|number| number as usize).ok_or(format!("{value} is not a task's index"))
}

/// A task with replicas has an address for each.
fn host_and_port(address: &str) -> Result<(String, Option<u16>)> {
    let address = address.split(',').next().unwrap_or_default().trim();
    let (host, port) = match address.strip_prefix(':').filter(|port| !port.contains(':')) {
        Some(port) => parse_host_and_port(&format!("localhost:{port}"))?,
        None => parse_host_and_port(address)?,
    };
    Ok((host, port.filter(|&port| port != 0)))
}

fn with_port(address: &str) -> Option<(String, u16)> {
    let (host, port) = host_and_port(address).ok()?;
    Some((host, port?))
}
