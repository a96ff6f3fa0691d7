//! Loading someone else's model, by way of [`super::filling`].

use std::collections::BTreeMap;
use std::path::Path;

use super::LoadOptions;
use super::engine::Engine;
use super::filling::Filling;
use super::loader::{JobInput, JobPart, ReadJob, WantedBuffer};
use crate::dtype::DType;
use crate::error::Result;
use crate::memory::{Buffer, Overwriter};
use crate::store::model::Model;
use crate::store::model::floats::Conversion;

/// How much of a model's file one thread reads in one go.
const JOB_BYTES: u64 = 32 << 20;

impl Engine {
    /// Returns the buffers by their names in the files.
    pub fn load(
        &self,
        prefix: &str,
        path: &Path,
        device: usize,
        options: &LoadOptions,
    ) -> Result<BTreeMap<String, Buffer>> {
        options.validate()?;
        self.memory.device(device)?;
        self.gate().check_may_cut()?;
        let (scope, control) = (self.scope(prefix)?, &options.control.afresh());
        let mut model = Model::open(path)?;
        if let Some(patterns) = &options.tensors {
            model.choose(patterns)?;
        }
        let (wanted, jobs) = plan(&model, device, options.floats);

        let mut lock = Some(self.lock_awake(&scope, control)?);
        let (wanted, jobs, by, in_the_files) = (&wanted[..], &jobs[..], Overwriter::Load, &|error| error);
        let filling = Filling {
            engine: self,
            scope: &scope,
            wanted,
            jobs,
            by,
            staging_limit: u64::MAX,
            control,
            in_the_files,
            check_read: &|| model.check_one_version(),
        };
        let mut filled = filling.run(&mut lock)?;
        // Part of a model does not make up for a load that failed halfway.
        if filled.quiesced.is_some() && options.tensors.is_none() {
            self.torn().clear_failed_load(prefix);
        }
        let is_alone = self.memory.shared.names.under(prefix).len() == wanted.len();
        let mut metadata = scope.metadata.lock();
        if is_alone {
            metadata.clear();
        }
        metadata.extend(model.files.iter().flat_map(|file| file.metadata.clone()));
        Ok(wanted.iter().map(|it| it.name.to_owned()).zip(filled.buffers.drain(..)).collect())
    }
}

/// Large tensors are split between jobs. Small neighbours share one, if they are converted alike.
fn plan(model: &Model, device: usize, floats: Option<DType>) -> (Vec<WantedBuffer<'_>>, Vec<ReadJob<'_>>) {
    let (mut wanted, mut jobs) = (Vec::new(), Vec::<ReadJob>::new());
    for file in &model.files {
        // Where in the file the last job began and has got to, and its conversion.
        let mut open = None;
        for (start, tensor) in &file.tensors {
            let conversion = floats.and_then(|to| Conversion::between(tensor.dtype, to));
            let dtype = conversion.map_or(tensor.dtype, |it| it.to);
            let converted = |bytes: u64| bytes / tensor.dtype.size() * dtype.size();
            for offset in (0..tensor.bytes).step_by(JOB_BYTES as usize) {
                let (at, bytes) = (start + offset, JOB_BYTES.min(tensor.bytes - offset));
                let has_room = |&(began, end, its): &(u64, u64, _)| {
                    end == at && at + bytes - began <= JOB_BYTES && its == conversion
                };
                let began = open.filter(has_room).map(|(began, ..)| began).unwrap_or_else(|| {
                    let input = JobInput::Plain { file, offset: at, conversion };
                    jobs.push(ReadJob { input, parts: Vec::new() });
                    at
                });
                open = Some((began, at + bytes, conversion));
                let part = JobPart {
                    buffer: Some(wanted.len()),
                    offset: converted(offset),
                    bytes: converted(bytes),
                };
                jobs.last_mut().expect("one is open").parts.push(part);
            }
            wanted.push(WantedBuffer {
                name: &tensor.name,
                dtype,
                shape: &tensor.shape,
                device,
                address: None,
            });
        }
    }
    (wanted, jobs)
}
