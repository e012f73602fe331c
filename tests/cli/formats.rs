//! What version 1 of the socket's formats looks like. A later release may add fields, and must keep all of these.

use belay::peers::{CallEvent, ErrorCode, GroupRequest};
use belay::status::Status;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub const STATUS: &str = include_str!("golden/status-1.json");

/// Whether `new` says all that `old` does.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| keeps(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[track_caller]
fn survives<T: Serialize + DeserializeOwned>(text: &str) {
    let written = json!(serde_json::from_str::<T>(text).unwrap());
    assert!(keeps(&written, &serde_json::from_str(text).unwrap()), "{text}\nbecame\n{written}");
}

#[test]
fn answers_are_read_and_written_as_in_version_1() {
    survives::<Status>(STATUS);
    include_str!("golden/events-1.ndjson").lines().for_each(survives::<CallEvent>);
    let codes =
        "badRequest noRoute tooLarge busy forbidden noService notSelected noRank impossible plane preflight gone";
    codes.split(' ').for_each(|code| survives::<ErrorCode>(&json!(code).to_string()));
}

#[test]
fn a_request_has_no_field_that_an_agent_of_version_1_would_refuse() {
    let full = json!({
        "service": "train", "size": 3, "rankLabel": "rank", "selector": "a=b", "planes": ["data"], "min": 2,
        "noBarrier": true,
    });
    assert_eq!(json!(serde_json::from_value::<GroupRequest>(full.clone()).unwrap()), full);
    assert_eq!(json!(GroupRequest::default()), json!({}));
}

#[test]
fn what_a_later_release_adds_to_an_answer_is_passed_over() {
    let read = |event: Value| serde_json::from_value::<CallEvent>(event).unwrap();
    assert_eq!(read(json!({"event": "later", "more": 1})), CallEvent::Unknown);
    let refusal = json!({"event": "refused", "code": "later", "message": "no", "more": 1});
    assert_eq!(read(refusal), CallEvent::Refused(ErrorCode::Unknown.because("no")));
}
