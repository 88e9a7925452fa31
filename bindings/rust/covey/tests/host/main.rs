//! Tests of the crate on host memory. They share one binary, since each binary costs a link.

mod collectives;
mod creation;
mod custom_op;
mod departures;
mod elastic;
mod elements;
mod failures;
mod futures;
mod groups;
mod insight;
mod logging;
mod models;
mod refusals;
mod requests;
mod resources;
mod support;
mod table;
mod values;
mod window;
mod window_lifetime;
