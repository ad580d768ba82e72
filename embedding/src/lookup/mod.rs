//! A lookup has two rounds: ids to their owners, and vectors back. Its gradient has one, to the owners.

mod batch;
mod gradient;
mod route;
mod vectors;

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};
use tfwire::{Buffer, Result};

pub use self::batch::{Batch, Combiner, LookupOptions, Samples};
pub use self::gradient::{Gradient, PooledGradient};
use self::vectors::{Packer, Vectors, unpack};
use crate::matrix::{Matrix, floats};
use crate::messages::{Messages, encode};
use crate::{Exchange, Rows, Table, UnknownKeys, Values, invalid, shard_lock};

/// What one rank asks of one table.
pub struct Lookup<'a> {
    /// This rank's part.
    pub table: Table<'a, Values<'a>>,
    /// This rank's ids.
    pub batch: Batch<'a>,
    /// The rest.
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
struct Request {
    /// The first rank's names the later rounds, so that those of different lookups are never matched.
    serial: u64,
    tables: String,
    bags: Vec<Matrix>,
}

#[derive(Serialize, Deserialize)]
struct Trace {
    serial: u64,
    ranks: usize,
    /// The rest is for each table.
    samples: Vec<usize>,
    asked: Vec<Vectors>,
    served: Vec<Vectors>,
}

/// For each table: the vectors that this rank makes, and room for those that it gets.
type Served = (Vec<Vectors>, Vec<Buffer>);

impl Exchange<'_> {
    /// Looks up a batch in each table. The ranks give the same tables, and batches of any sizes.
    ///
    /// What is wrong at one rank, such as an id that its table lacks, is an error at all.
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
        let (messages, asked) = self.all_to_all("ids", || self.ask(lookups))?;
        let requests: Vec<Request> = messages.decode()?;
        self.check_agreement(requests.iter().map(|it| &it.tables))?;
        let serial = requests[0].serial;
        let (messages, (served, mut received)) = self.all_to_all_during(
            &format!("vectors of lookup {serial}"),
            || self.serve(lookups, requests, &asked),
            |served| self.serve_own_static_rows(lookups, &asked, served),
        )?;
        unpack(&messages, &asked, &mut received, self)?;

        let samples: Vec<_> = lookups.iter().map(|it| it.batch.samples.count()).collect();
        let mut vectors = Vec::new();
        for ((asked, received), &count) in asked.iter().zip(received).zip(&samples) {
            let mut sums = floats(self.pool, count, asked.dimension)?;
            let source = Values::Float32(cast_slice(&received));
            asked.matrix.multiply_transposed(count, source, cast_slice_mut(&mut sums), self.workers);
            vectors.push(sums);
        }
        let ranks = self.place().size;
        Ok(Found { vectors, trace: encode(&Trace { serial, ranks, samples, asked, served })? })
    }

    /// Takes the gradients of a lookup's vectors back to the owners of the rows.
    pub fn gradient(&self, trace: &[u8], upstream: &[&[f32]]) -> Result<Vec<Gradient>> {
        let merge = |bytes: Buffer| PooledGradient::from_bytes(&bytes)?.merge(self.pool, self.workers);
        self.send_gradient(trace, upstream)?.into_iter().map(merge).collect()
    }

    /// As [`gradient`](Self::gradient), but it gives the bytes of each table's [`PooledGradient`].
    pub fn send_gradient(&self, trace: &[u8], upstream: &[&[f32]]) -> Result<Vec<Buffer>> {
        let trace = postcard::from_bytes(trace).ok().filter(|it: &Trace| it.ranks == self.place().size);
        let Trace { serial, samples, asked, served, .. } =
            trace.ok_or_else(|| invalid("that is not the trace of a lookup in this group"))?;
        let (messages, mut gradients) = self.all_to_all(&format!("gradient of lookup {serial}"), || {
            let due = asked.iter().zip(&samples).map(|(it, samples)| samples * it.dimension);
            if !upstream.iter().map(|it| it.len()).eq(due) {
                return Err(invalid("the gradients do not have the shapes of the lookup's results"));
            }
            let (mut packer, mut gradients) = (Packer::new(&asked, self)?, Vec::new());
            for ((asked, served), rows) in asked.iter().zip(&served).zip(upstream) {
                let mut gradient = PooledGradient::allocate(served, self.pool)?;
                packer.pack(asked, Values::Float32(rows), self);
                asked.keep_own(Values::Float32(rows), served, &mut gradient, self);
                gradients.push(gradient);
            }
            Ok((packer.finish(), gradients))
        })?;
        unpack(&messages, &served, &mut gradients, self)?;
        Ok(gradients)
    }

    fn ask(&self, lookups: &[Lookup]) -> Result<(Messages, Vec<Vectors>)> {
        static LOOKUPS: AtomicU64 = AtomicU64::new(0);
        let (place, serial) = (self.place(), LOOKUPS.fetch_add(1, Ordering::Relaxed));
        let (mut bags, mut asked) = (vec![Vec::new(); place.size], Vec::new());
        for lookup in lookups {
            lookup.table.check(&lookup.table.rows, place)?;
            let (requests, vectors) = route::route(lookup, place.size)?;
            bags.iter_mut().zip(requests).for_each(|(bags, request)| bags.push(request));
            asked.push(vectors);
        }
        let tables = lookups.iter().map(Lookup::description).collect::<Vec<_>>().join(", ");
        let requests = bags.into_iter().map(|bags| Request { serial, tables: tables.clone(), bags });
        Ok((Messages::of(self.pool, requests)?, asked))
    }

    /// Does all that can fail, and all that the other ranks wait for.
    fn serve(
        &self,
        lookups: &[Lookup],
        requests: Vec<Request>,
        asked: &[Vectors],
    ) -> Result<(Messages, Served)> {
        let mut served: Vec<_> = lookups.iter().map(|it| Vectors::new(it.table.dimension)).collect();
        for request in requests {
            served.iter_mut().zip(&request.bags).try_for_each(|(vectors, bags)| vectors.add_rank(bags))?;
        }
        let (mut packer, mut received) = (Packer::new(&served, self)?, Vec::new());
        for ((Lookup { table, options, .. }, vectors), asked) in lookups.iter().zip(&mut served).zip(asked) {
            let mut buffer = floats(self.pool, asked.matrix.rows(), table.dimension)?;
            match &table.rows {
                Rows::Static { shard, .. } => {
                    let ranks = self.place().size;
                    vectors
                        .matrix
                        .columns
                        .iter_mut()
                        .for_each(|id| *id = table.placement.row(*id, ranks) as i64);
                    let _lock = shard_lock::read(*shard);
                    packer.pack(vectors, *shard, self);
                }
                Rows::Dynamic(dynamic) => {
                    // From a copy, because a later key of the batch may evict an earlier one.
                    let keys = vectors.matrix.compact_all();
                    let mut rows = floats(self.pool, keys.len(), table.dimension)?;
                    let out = cast_slice_mut(&mut rows);
                    let have_rows = dynamic.look_up(&keys, options.unknown_keys, out, self.workers)?;
                    packer.pack(vectors, Values::Float32(out), self);
                    vectors.keep_own(Values::Float32(out), asked, &mut buffer, self);
                    if have_rows.contains(&false) {
                        // They get no gradient, by which an optimizer would insert them.
                        vectors.matrix.retain(|column| have_rows[column as usize]);
                    }
                    vectors.matrix.columns.iter_mut().for_each(|column| *column = keys[*column as usize]);
                }
            }
            received.push(buffer);
        }
        Ok((packer.finish(), (served, received)))
    }

    fn serve_own_static_rows(&self, lookups: &[Lookup], asked: &[Vectors], (served, received): &mut Served) {
        for (at, lookup) in lookups.iter().enumerate() {
            if let Rows::Static { shard, .. } = lookup.table.rows {
                let _lock = shard_lock::read(shard);
                served[at].keep_own(shard, &asked[at], &mut received[at], self);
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
