//! The config as this node has it: a plane with `pools` is on the one that the Node's labels select.

use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::{oneshot, watch};

use crate::cluster::Snapshot;
use crate::cluster::nodes::OwnNode;
use crate::config::Config;

/// Follows both. Until the Node has been read, such a plane is on no pool. So whatever judges links or NICs awaits the
/// future first, or it would report a fault at each start of the agent.
pub fn follow(
    mut config: watch::Receiver<Arc<Config>>,
    mut own_node: watch::Receiver<Snapshot<OwnNode>>,
) -> (watch::Receiver<Arc<Config>>, impl Future<Output = ()> + Clone) {
    let (sender, local) = watch::channel(config.borrow().clone());
    let (until_read, node_read) = oneshot::channel::<()>();
    tokio::spawn(async move {
        let (mut labels, mut until_read) = (None, Some(until_read));
        loop {
            // A Node that has been deleted moves no pod to another rack.
            labels = own_node.borrow_and_update().items.values().next().map(|own| own.labels.clone()).or(labels);
            let whole = config.borrow_and_update().clone();
            let here = labels.as_ref().map_or(whole.clone(), |labels| Arc::new(whole.on_node(labels)));
            sender.send_if_modified(|old| std::mem::replace(old, here) != *old);
            until_read.take_if(|_| own_node.borrow().listed);
            tokio::select! {
                Ok(()) = config.changed() => {}
                Ok(()) = own_node.changed() => {}
                else => return,
            }
        }
    });
    (local, node_read.map(drop).shared())
}
