//! Rank 0's side of the server. Connections' threads check requests and queue them, and the thread that owns the
//! communicator runs them in turn.

use std::net::TcpListener;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::thread;

use covey::{AbortHandle, Communicator};
use serde::Deserialize;
use serde_json::json;
use tokenizers::Tokenizer;

use crate::checkpoint::Dimensions;
use crate::http::{self, Request, Response, Status};
use crate::model::Model;
use crate::{Error, Result, generation};

const MAX_WAITING: usize = 64;
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a prompt and max_tokens")]
struct Parameters {
    prompt: String,
    max_tokens: Option<usize>,
}

struct Job {
    prompt: Vec<u32>,
    max_tokens: usize,
    reply: Sender<Result<Vec<u32>>>,
}

/// Serves until the process ends. After a failure it goes on answering, with the reason.
pub fn run(comm: &Communicator, model: &Model, tokenizer: Tokenizer, listener: TcpListener, pids: Vec<u32>) {
    let (queue, jobs) = mpsc::sync_channel(MAX_WAITING);
    let service = Service { tokenizer, dimensions: model.dimensions, pids, ranks: comm.abort_handle(), queue };
    thread::spawn(move || http::serve(listener, move |request| service.route(&request)));
    for Job { prompt, max_tokens, reply } in jobs {
        let outcome = generation::lead(comm, model, prompt, max_tokens);
        if let Err(error) = &outcome {
            // If the failure is this rank's alone, the workers still wait in the middle of the request.
            comm.abandon(error);
        }
        reply.send(outcome).ok();
    }
}

struct Service {
    tokenizer: Tokenizer,
    dimensions: Dimensions,
    pids: Vec<u32>,
    /// Tells any thread of a failure, also while the communicator is busy.
    ranks: AbortHandle,
    queue: SyncSender<Job>,
}

impl Service {
    fn route(&self, request: &Request) -> Response {
        match (request.path.as_str(), request.method.as_str()) {
            ("/generate", "POST") => self.generate(&request.body).unwrap_or_else(|refusal| refusal),
            ("/generate", _) => Status::MethodNotAllowed("POST").because("/generate takes POST"),
            ("/health", "GET") => self.health(),
            ("/health", _) => Status::MethodNotAllowed("GET").because("/health takes GET"),
            _ => Status::NotFound.because("there are only POST /generate and GET /health"),
        }
    }

    fn health(&self) -> Response {
        let mut response = match self.ranks.check() {
            Ok(()) => Response { status: Status::Ok, body: json!({}) },
            Err(error) => unavailable(error.into()),
        };
        response.body["pids"] = json!(self.pids);
        response
    }

    fn generate(&self, body: &[u8]) -> Result<Response, Response> {
        let (prompt, max_tokens) = self.parse(body).map_err(|error| Status::BadRequest.because(error))?;
        let (reply, outcome) = mpsc::channel();
        self.queue
            .try_send(Job { prompt, max_tokens, reply })
            .map_err(|_| Status::TooManyRequests.because(format!("{MAX_WAITING} requests are waiting; try later")))?;
        let tokens =
            outcome.recv().map_err(|_| Status::Unavailable.because("the server is ending"))?.map_err(unavailable)?;
        let text = self.tokenizer.decode(&tokens, false).map_err(|error| Status::InternalError.because(error))?;
        Ok(Response { status: Status::Ok, body: json!({ "text": text, "tokens": tokens }) })
    }

    /// Whatever this accepts, the ranks can run: a bad request never reaches them.
    fn parse(&self, body: &[u8]) -> Result<(Vec<u32>, usize)> {
        let parameters: Parameters = serde_json::from_slice(body).map_err(|error| {
            format!(r#"the body must be JSON like {{"prompt": "Hello", "max_tokens": 16}}: {error}"#)
        })?;
        let max_tokens = parameters.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        if max_tokens == 0 {
            return Err("max_tokens must be at least 1".into());
        }
        let prompt = self.tokenizer.encode_fast(parameters.prompt, false)?.get_ids().to_vec();
        if prompt.is_empty() {
            return Err("the prompt is empty".into());
        }
        let Dimensions { positions, vocabulary, .. } = self.dimensions;
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(
                format!("the prompt has token {token}, which the tokenizer knows and the model does not").into()
            );
        }
        let tokens = prompt.len();
        if tokens.saturating_add(max_tokens) > positions {
            return Err(format!(
                "the prompt's {tokens} tokens and max_tokens of {max_tokens} exceed the model's {positions} positions"
            )
            .into());
        }
        Ok((prompt, max_tokens))
    }
}

fn unavailable(error: Error) -> Response {
    let mut response = Status::Unavailable.because(&error);
    if let Some(error) = error.downcast_ref::<covey::Error>() {
        response.body["kind"] = json!(format!("{:?}", error.kind()));
        response.body["ranks"] = json!(error.ranks());
    }
    response
}
