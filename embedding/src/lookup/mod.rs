//! A lookup has two all-to-all rounds: ids to their owners, and vectors back. Its gradient has one, to the
//! owners.

mod batch;

mod route;
mod vectors;

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};
use tfwire::{Buffer, Result};

pub use self::batch::{Batch, Combiner, LookupOptions, Samples};

use self::vectors::{Packer, Vectors, unpack};
use crate::dynamic::UnknownKeys;
use crate::exchange::Exchange;
use crate::exchange::messages::Messages;
use crate::rows::matrix::Matrix;
use crate::rows::shard_lock;
use crate::rows::values::Values;
use crate::support::codec::encode;
use crate::support::invalid;
use crate::support::memory::floats;
use crate::table::{Gradient, PooledGradient, Rows, Table};

/// One rank's lookup in one table.
pub struct Lookup<'a> {
    /// This rank's shard.
    pub table: Table<'a, Values<'a>>,
    /// This rank's ids.
    pub batch: Batch<'a>,
    /// Further options.
    pub options: LookupOptions<'a>,
}

/// The result of a lookup.
pub struct Found {
    /// For each table, a float32 vector for each sample.
    pub vectors: Vec<Buffer>,
    /// What [`Exchange::gradient`] needs to know of it.
    pub trace: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct LookupRequest {
    /// Rank 0's serial number names the later rounds, so that the rounds of different lookups are never
    /// matched.
    serial: u64,
    tables: String,
    bags: Vec<Matrix>,
}

#[derive(Serialize, Deserialize)]
struct Trace {
    serial: u64,
    ranks: usize,
    /// This and the following fields have an entry for each table.
    samples: Vec<usize>,
    requested: Vec<Vectors>,
    served: Vec<Vectors>,
}

/// For each table: the vectors that this rank serves, and a buffer for those that it receives.
type Served = (Vec<Vectors>, Vec<Buffer>);

impl Exchange<'_> {
    /// Looks up a batch in each table. All ranks give the same tables, and batches of any sizes.
    ///
    /// An error at one rank, such as an id that its table lacks, is an error at every rank.
    pub fn lookup(&self, lookups: &[(Table, Batch)]) -> Result<Found> {
        let lookups = lookups.iter().map(|(table, batch)| Lookup {
            table: table.as_float32(),
            batch: *batch,
            options: LookupOptions::default(),
        });
        self.lookup_with(&lookups.collect::<Vec<_>>())
    }

    /// As [`lookup`](Self::lookup), with options, in tables of either precision.
    pub fn lookup_with(&self, lookups: &[Lookup]) -> Result<Found> {
        let (messages, requested) = self.all_to_all("ids", || self.make_requests(lookups))?;
        let requests: Vec<LookupRequest> = messages.decode()?;
        self.check_agreement(requests.iter().map(|it| &it.tables))?;
        let serial = requests[0].serial;
        let (messages, (served, mut received)) = self.all_to_all_during(
            &format!("vectors of lookup {serial}"),
            || self.serve(lookups, requests, &requested),
            |served| self.serve_own_static_rows(lookups, &requested, served),
        )?;
        unpack(&messages, &requested, &mut received, self)?;

        let samples: Vec<_> = lookups.iter().map(|it| it.batch.samples.count()).collect();
        let mut vectors = Vec::new();
        for ((requested, received), &count) in requested.iter().zip(received).zip(&samples) {
            let mut sums = floats(self.pool, count, requested.dimension)?;
            let source = Values::Float32(cast_slice(&received));
            requested.matrix.multiply_transposed(count, source, cast_slice_mut(&mut sums), self.workers);
            vectors.push(sums);
        }
        let ranks = self.place().size;
        Ok(Found { vectors, trace: encode(&Trace { serial, ranks, samples, requested, served })? })
    }

    /// Sends the gradients of a lookup's vectors back to the owners of the rows.
    pub fn gradient(&self, trace: &[u8], upstream: &[&[f32]]) -> Result<Vec<Gradient>> {
        let merge = |bytes: Buffer| PooledGradient::from_bytes(&bytes)?.merge(self.pool, self.workers);
        self.send_gradient(trace, upstream)?.into_iter().map(merge).collect()
    }

    /// As [`gradient`](Self::gradient), but it gives the bytes of each table's [`PooledGradient`].
    pub fn send_gradient(&self, trace: &[u8], upstream: &[&[f32]]) -> Result<Vec<Buffer>> {
        let trace = postcard::from_bytes(trace).ok().filter(|it: &Trace| it.ranks == self.place().size);
        let Trace { serial, samples, requested, served, .. } =
            trace.ok_or_else(|| invalid("that is not the trace of a lookup in this group"))?;
        let (messages, mut gradients) = self.all_to_all(&format!("gradient of lookup {serial}"), || {
            let expected = requested.iter().zip(&samples).map(|(it, samples)| samples * it.dimension);
            if !upstream.iter().map(|it| it.len()).eq(expected) {
                return Err(invalid("the gradients do not have the shapes of the lookup's results"));
            }
            let (mut packer, mut gradients) = (Packer::new(&requested, self)?, Vec::new());
            for ((requested, served), rows) in requested.iter().zip(&served).zip(upstream) {
                let mut gradient = PooledGradient::allocate(served.dimension, &served.matrix, self.pool)?;
                packer.pack(requested, Values::Float32(rows), self);
                requested.keep_own(Values::Float32(rows), served, &mut gradient, self);
                gradients.push(gradient);
            }
            Ok((packer.finish(), gradients))
        })?;
        unpack(&messages, &served, &mut gradients, self)?;
        Ok(gradients)
    }

    fn make_requests(&self, lookups: &[Lookup]) -> Result<(Messages, Vec<Vectors>)> {
        static LOOKUPS: AtomicU64 = AtomicU64::new(0);
        let (place, serial) = (self.place(), LOOKUPS.fetch_add(1, Ordering::Relaxed));
        let (mut bags, mut requested) = (vec![Vec::new(); place.size], Vec::new());
        for lookup in lookups {
            lookup.table.check(&lookup.table.rows, place)?;
            let (requests, vectors) =
                route::route(&lookup.table, &lookup.batch, &lookup.options, place.size)?;
            for (bags, request) in bags.iter_mut().zip(requests) {
                bags.push(request);
            }
            requested.push(vectors);
        }
        let tables = lookups.iter().map(Lookup::description).collect::<Vec<_>>().join(", ");
        let requests = bags.into_iter().map(|bags| LookupRequest { serial, tables: tables.clone(), bags });
        Ok((Messages::of(self.pool, requests)?, requested))
    }

    /// Makes the other ranks' vectors, and does everything else that can fail. This rank's own vectors from
    /// static tables are made later, while the messages are in flight.
    fn serve(
        &self,
        lookups: &[Lookup],
        requests: Vec<LookupRequest>,
        requested: &[Vectors],
    ) -> Result<(Messages, Served)> {
        let mut served: Vec<_> = lookups.iter().map(|it| Vectors::new(it.table.dimension)).collect();
        for request in requests {
            for (vectors, bags) in served.iter_mut().zip(&request.bags) {
                vectors.add_rank(bags)?;
            }
        }
        let (mut packer, mut received) = (Packer::new(&served, self)?, Vec::new());
        for ((Lookup { table, options, .. }, vectors), requested) in
            lookups.iter().zip(&mut served).zip(requested)
        {
            let mut buffer = floats(self.pool, requested.matrix.rows(), table.dimension)?;
            match &table.rows {
                Rows::Static { shard, .. } => {
                    let ranks = self.place().size;
                    for id in &mut vectors.matrix.columns {
                        *id = table.placement.row(*id, ranks) as i64;
                    }
                    let _lock = shard_lock::read(*shard);
                    packer.pack(vectors, *shard, self);
                }
                Rows::Dynamic(dynamic) => {
                    // Served from a copy, because a later key of the batch may evict an earlier one.
                    let keys = vectors.matrix.compact_all();
                    let mut rows = floats(self.pool, keys.len(), table.dimension)?;
                    let out = cast_slice_mut(&mut rows);
                    let have_rows = dynamic.look_up(&keys, options.unknown_keys, out, self.workers)?;
                    packer.pack(vectors, Values::Float32(out), self);
                    vectors.keep_own(Values::Float32(out), requested, &mut buffer, self);
                    if have_rows.contains(&false) {
                        // Keys without rows get no gradient, since an optimizer would then insert them.
                        vectors.matrix.retain(|column| have_rows[column as usize]);
                    }
                    for column in &mut vectors.matrix.columns {
                        *column = keys[*column as usize];
                    }
                }
            }
            received.push(buffer);
        }
        Ok((packer.finish(), (served, received)))
    }

    fn serve_own_static_rows(
        &self,
        lookups: &[Lookup],
        requested: &[Vectors],
        (served, received): &mut Served,
    ) {
        for (at, lookup) in lookups.iter().enumerate() {
            if let Rows::Static { shard, .. } = lookup.table.rows {
                let _lock = shard_lock::read(shard);
                served[at].keep_own(shard, &requested[at], &mut received[at], self);
            }
        }
    }
}

impl Lookup<'_> {
    /// What the ranks must agree on.
    fn description(&self) -> String {
        let manner = match (&self.table.rows, self.options.unknown_keys) {
            (Rows::Dynamic(_), UnknownKeys::Zeros) => " only to read",
            (Rows::Dynamic(_), UnknownKeys::Filter) => " with the filter",
            _ => "",
        };
        format!("{}{manner}", self.table)
    }
}
