//! A GPT-2 model's folder, as the model hub has it, from which a rank reads only its share of each tensor.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use safetensors::tensor::{Dtype, Metadata};
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::Result;

const ELEMENT_BYTES: usize = size_of::<f32>();

/// What the server needs of `config.json`.
#[derive(Clone, Copy, Deserialize)]
pub struct Dimensions {
    #[serde(rename = "n_layer")]
    pub layers: usize,
    #[serde(rename = "n_head")]
    pub heads: usize,
    #[serde(rename = "n_embd")]
    pub width: usize,
    #[serde(rename = "n_positions")]
    pub positions: usize,
    #[serde(rename = "vocab_size")]
    pub vocabulary: usize,
    #[serde(rename = "layer_norm_epsilon")]
    pub epsilon: f64,
    #[serde(rename = "eos_token_id")]
    pub end_of_text: u32,
    #[serde(rename = "activation_function")]
    _activation: Activation,
}

/// The only one that the model has. Its weights would not tell that another is wanted.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activation {
    GeluNew,
}

impl Dimensions {
    pub fn check_split(&self, ranks: usize) -> Result<()> {
        let heads = self.heads;
        if ranks == 0 || !heads.is_multiple_of(ranks) {
            return Err(
                format!("the number of ranks must divide the model's {heads} heads, and {ranks} does not").into()
            );
        }
        Ok(())
    }
}

pub struct Checkpoint {
    pub dimensions: Dimensions,
    file: File,
    tensors: Metadata,
    data_start: u64,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let dimensions = with_file(folder, "config.json", |path| Ok(serde_json::from_slice(&fs::read(path)?)?))?;
        with_file(folder, "model.safetensors", |path| {
            let mut file = File::open(path)?;
            let mut length = [0; 8];
            file.read_exact(&mut length)?;
            let length = u64::from_le_bytes(length);
            let tensors: Metadata = serde_json::from_reader(BufReader::new((&file).take(length)))?;
            let data_start = length.saturating_add(8);
            if file.metadata()?.len() < data_start.saturating_add(tensors.data_len() as u64) {
                return Err("it is cut short".into());
            }
            Ok(Self { dimensions, file, tensors, data_start })
        })
    }

    pub fn vector(&self, name: &str, length: usize) -> Result<Tensor> {
        let mut bytes = vec![0; length * ELEMENT_BYTES];
        self.file.read_exact_at(&mut bytes, self.start_of(name, &[length])?)?;
        Ok(Tensor::from_raw_buffer(&bytes, DType::F32, &[length], &Device::Cpu)?)
    }

    /// These rows and columns of a matrix of that shape.
    pub fn block(&self, name: &str, shape: [usize; 2], rows: Range<usize>, columns: Range<usize>) -> Result<Tensor> {
        let start = self.start_of(name, &shape)?;
        let mut bytes = vec![0; rows.len() * columns.len() * ELEMENT_BYTES];
        for (row, piece) in rows.clone().zip(bytes.chunks_mut(columns.len() * ELEMENT_BYTES)) {
            let offset = (row * shape[1] + columns.start) * ELEMENT_BYTES;
            self.file.read_exact_at(piece, start + offset as u64)?;
        }
        Ok(Tensor::from_raw_buffer(&bytes, DType::F32, &[rows.len(), columns.len()], &Device::Cpu)?)
    }

    fn start_of(&self, name: &str, shape: &[usize]) -> Result<u64> {
        // distilgpt2 has the prefix, and gpt2 does not.
        let found = self.tensors.info(&format!("transformer.{name}")).or_else(|| self.tensors.info(name));
        match found {
            Some(tensor) if tensor.dtype == Dtype::F32 && tensor.shape == shape => {
                Ok(self.data_start + tensor.data_offsets.0 as u64)
            }
            _ => {
                Err(format!("model.safetensors has no float32 {name} of the shape {shape:?} that config.json implies")
                    .into())
            }
        }
    }
}

pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    with_file(folder, "tokenizer.json", |path| Tokenizer::from_file(path))
}

fn with_file<T>(folder: &Path, name: &str, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let path = folder.join(name);
    read(&path).map_err(|error| {
        format!(
            "cannot read {}: {error}. To get a model: hf download distilbert/distilgpt2 config.json tokenizer.json \
             model.safetensors --local-dir FOLDER",
            path.display()
        )
        .into()
    })
}
