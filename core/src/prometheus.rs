//! The statistics in Prometheus's text format.

use std::fmt::{self, Write};

use crate::{Counts, Latency, Runtime, Stats};

impl Runtime {
    /// The [statistics](Self::stats) and the pool's memory, in Prometheus's text format.
    pub fn prometheus(&self) -> String {
        let mut text = String::new();
        self.write_metrics(&mut text).expect("a string takes any text");
        text
    }

    fn write_metrics(&self, out: &mut String) -> fmt::Result {
        let stats = self.stats();
        for (index, (name, _)) in Counts::default().named().into_iter().enumerate() {
            writeln!(out, "# TYPE tfwire_{name}_total counter")?;
            for (transport, stats) in &stats {
                let mut unnamed = stats.named()[index].1;
                for (peer, counts) in &stats.peers {
                    let (labels, count) = (labels(transport, "peer", peer), counts.named()[index].1);
                    unnamed = unnamed.saturating_sub(count);
                    writeln!(out, "tfwire_{name}_total{{{labels}}} {count}")?;
                }
                // So that a sum over the peers is the total, and a transport that is idle has a series.
                writeln!(out, "tfwire_{name}_total{{{}}} {unnamed}", labels(transport, "peer", ""))?;
            }
        }
        let latencies: [fn(&Stats) -> Latency; 2] = [|it| it.fetch_latency, |it| it.call_latency];
        for (kind, latency) in ["fetch", "call"].into_iter().zip(latencies) {
            writeln!(out, "# TYPE tfwire_{kind}_seconds summary")?;
            for (transport, latency) in stats.iter().map(|(name, stats)| (name, latency(stats))) {
                write_summary(out, &format!("tfwire_{kind}_seconds"), transport, latency)?;
            }
        }
        writeln!(out, "# TYPE tfwire_pool_bytes gauge")?;
        let pool = self.pool().stats();
        [("idle", pool.idle), ("staging", pool.staging), ("tensors", pool.tensors)]
            .into_iter()
            .try_for_each(|(state, bytes)| writeln!(out, "tfwire_pool_bytes{{state=\"{state}\"}} {bytes}"))
    }
}

fn write_summary(out: &mut String, name: &str, transport: &str, latency: Latency) -> fmt::Result {
    if latency.count == 0 {
        return Ok(());
    }
    for (quantile, time) in [("0.5", latency.p50), ("0.9", latency.p90), ("0.99", latency.p99)] {
        writeln!(out, "{name}{{{}}} {}", labels(transport, "quantile", quantile), time.as_secs_f64())?;
    }
    let transport = escape(transport);
    writeln!(out, "{name}_sum{{transport=\"{transport}\"}} {}", latency.sum.as_secs_f64())?;
    writeln!(out, "{name}_count{{transport=\"{transport}\"}} {}", latency.count)
}

fn labels(transport: &str, name: &str, value: &str) -> String {
    format!("transport=\"{}\",{name}=\"{}\"", escape(transport), escape(value))
}

/// Makes any text the value of a label.
pub fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
