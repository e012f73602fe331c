//! Following objects as they change, for when the moment matters.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use futures::{AsyncBufReadExt, StreamExt};
use serde_json::Value;

use super::{Kind, Lab};

/// The changes to some objects since the watch began. It ends when dropped.
pub struct Watch {
    seen: Arc<Mutex<Vec<(SystemTime, Value)>>>,
    task: tokio::task::JoinHandle<()>,
}

impl Lab {
    /// Watches the objects in a namespace, or everywhere if it is `""`. Returns once no change can be missed.
    pub fn watch(&self, kind: Kind, namespace: &str) -> Watch {
        let path = kind.collection(namespace);
        let list = self.call("GET", &format!("{path}?limit=1"), None).unwrap();
        let version = |object: &Value| object["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
        let mut from = version(&list);
        let request = move |from: &str| {
            http::Request::get(format!("{path}?watch=true&resourceVersion={from}")).body(Vec::new()).unwrap()
        };
        let (client, seen) = (self.api.client.clone(), Arc::new(Mutex::new(Vec::new())));
        let log = seen.clone();
        let task = self.api.runtime.spawn(async move {
            // A busy API server ends a watch that falls behind a burst of changes.
            while let Ok(stream) = client.request_stream(request(&from)).await {
                let mut lines = std::pin::pin!(stream.lines());
                while let Some(Ok(line)) = lines.next().await {
                    let (at, event): (_, Value) = (SystemTime::now(), serde_json::from_str(&line).unwrap());
                    from = version(&event["object"]);
                    log.lock().unwrap().push((at, event));
                }
            }
        });
        Watch { seen, task }
    }
}

impl Watch {
    /// When an object first satisfied `wanted`, if one has. A deletion counts, with the object's last state.
    pub fn first(&self, wanted: impl Fn(&Value) -> bool) -> Option<SystemTime> {
        self.seen.lock().unwrap().iter().find(|(_, event)| wanted(&event["object"])).map(|(at, _)| *at)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.task.abort();
    }
}
