//! The variables that launchers read.
//!
//! Each rule is here twice, as shell for the file `env` and as Rust for `belay run`. The tests hold the two together.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use super::files::FileOptions;
use super::{Peer, Table, rdma_settings};

/// Linux refuses to start a program that has a longer environment variable.
const LONGEST_VARIABLE: usize = 128 * 1024 - 256;
/// PyTorch's own default. It is below the ports that Linux gives to outgoing connections.
const MASTER_PORT: &str = "29500";
/// In `BELAY_DEFAULTS`, says that the first option in `PET_RDZV_CONF` is Belay's.
const IS_HOST_NOTE: &str = " is_host;";

/// The variables of one table, for the file `env` and for the program of `belay run`.
pub struct Environment {
    /// What the table says. These replace any value that the container has.
    facts: Vec<(String, String)>,
    /// Settings for which the user's own value wins, in the order in which they are filled in.
    settings: Vec<(&'static str, Option<Fallback>)>,
    /// Whether this pod hosts the store of torchrun's c10d rendezvous, where torchrun might guess wrong.
    is_host: Option<bool>,
}

/// The value of a setting that the user has left unset or empty.
pub(super) enum Fallback {
    Text(String),
    /// Text that is right only if none of these other variables is set, and the container has all of these files.
    /// The one that writes `env` is another container, and may have other devices.
    TextIf {
        text: String,
        unless: &'static [&'static str],
        files: Vec<String>,
    },
    /// The values of other variables with colons between them, if all are set.
    Follow(&'static [&'static str]),
}

impl Environment {
    /// `peers` has each peer's address, and `from_tasks` the framework's own variables.
    pub(super) fn new(
        table: &Table,
        peers: &[(&Peer, IpAddr)],
        from_tasks: Vec<(String, String)>,
        options: FileOptions,
    ) -> Self {
        let position = peers.iter().position(|(peer, _)| Some(peer.rank) == table.rank);
        let me = position.map(|position| peers[position]);
        // Unless the user asked for a part of the group, a launcher must go on waiting for the ranks that are missing.
        let master = peers.first().copied().filter(|(peer, _)| options.partial || peer.rank == 0);
        let (nodes, node_rank) = match options.partial {
            true => (peers.len().to_string(), position.map(|position| position.to_string())),
            false => (table.size.to_string(), table.rank.map(|rank| rank.to_string())),
        };
        // `RANK` and `WORLD_SIZE` count processes, not pods, and are torchrun's to set.
        let facts = [
            ("BELAY_GROUP", Some(table.group.clone())),
            ("BELAY_DIGEST", Some(table.digest.clone())),
            ("BELAY_SIZE", Some(table.size.to_string())),
            ("BELAY_RANK", table.rank.map(|rank| rank.to_string())),
            ("BELAY_ADDR", me.map(|(_, ip)| ip.to_string())),
            ("NNODES", Some(nodes.clone())),
            ("PET_NNODES", Some(nodes)),
            ("NODE_RANK", node_rank.clone()),
            ("PET_NODE_RANK", node_rank),
        ];
        let facts = facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).chain(from_tasks);

        let text = |ip: Option<(&Peer, IpAddr)>| ip.map(|(_, ip)| Fallback::Text(ip.to_string()));
        let mut settings = vec![
            ("MASTER_ADDR", text(master)),
            ("MASTER_PORT", Some(Fallback::Text(MASTER_PORT.into()))),
            ("PET_MASTER_ADDR", Some(Fallback::Follow(&["MASTER_ADDR"]))),
            ("PET_MASTER_PORT", Some(Fallback::Follow(&["MASTER_PORT"]))),
            // c10d reads only this one. torchrun splits it at the last colon, so IPv6 needs no brackets.
            ("PET_RDZV_ENDPOINT", Some(Fallback::Follow(&["PET_MASTER_ADDR", "PET_MASTER_PORT"]))),
            ("PET_LOCAL_ADDR", text(me)),
            ("VLLM_HOST_IP", text(me)),
        ];
        settings.extend(interface_settings(table, me.map(|(peer, _)| peer)));
        settings.extend(rdma_settings::settings(table, me.map(|(peer, _)| peer)));

        // torchrun hosts the store if its host name resolves to the endpoint. That is never so on a plane, and is so
        // for every hostNetwork pod on the master's node. Elsewhere it is left to guess, which `--standalone` needs.
        let on_masters_address = me.zip(master).filter(|((_, mine), (_, masters))| mine == masters);
        Self {
            facts: facts.filter(|(_, value)| value.len() <= LONGEST_VARIABLE).collect(),
            settings,
            is_host: on_masters_address.map(|((me, _), (master, _))| me.rank == master.rank),
        }
    }

    /// The text of the file `env`.
    ///
    /// `BELAY_DEFAULTS` notes each setting that the file filled in. A shell that sources a newer file would otherwise
    /// take the old master's address for the user's own.
    pub(super) fn script(&self) -> String {
        let mut lines: Vec<_> =
            self.facts.iter().map(|(name, value)| format!("export {name}={}", quote(value))).collect();
        lines.push("# Kubernetes sets this to a URL if the namespace has a Service named master.".into());
        lines.push("case ${MASTER_PORT-} in *://*) unset MASTER_PORT ;; esac".into());
        lines.push("# Forget the values that an earlier copy of this file gave.".into());
        for (name, _) in &self.settings {
            lines.push(format!(r#"case ${{BELAY_DEFAULTS-}} in *" {name}=${{{name}-}};"*) unset {name} ;; esac"#));
        }
        let strip = "is_host=*,*) PET_RDZV_CONF=${PET_RDZV_CONF#*,} ;; is_host=*) unset PET_RDZV_CONF ;;";
        let strip = format!("case ${{PET_RDZV_CONF-}} in {strip} esac");
        lines.push(format!(r#"case ${{BELAY_DEFAULTS-}} in *"{IS_HOST_NOTE}"*) {strip} ;; esac"#));
        lines.push("export BELAY_DEFAULTS=''".into());
        lines.push("# Any other value is your own, and stays.".into());
        for (name, fallback) in &self.settings {
            if let Some((condition, word)) = fallback.as_ref().map(Fallback::shell) {
                let note = format!(r#"BELAY_DEFAULTS="$BELAY_DEFAULTS {name}=${name};""#);
                lines.push(format!(r#"if [ -z "${{{name}-}}" ]{condition}; then {name}={word}; {note}; fi"#));
            }
            lines.push(format!("export {name}"));
        }
        if let Some(is_host) = self.is_host {
            let add = format!(r#"export PET_RDZV_CONF="is_host={is_host}${{PET_RDZV_CONF:+,$PET_RDZV_CONF}}""#);
            let note = format!(r#"BELAY_DEFAULTS="$BELAY_DEFAULTS{IS_HOST_NOTE}""#);
            lines.push(format!("case ${{PET_RDZV_CONF-}} in *is_host*) ;; *) {add}; {note} ;; esac"));
        }
        lines.join("\n") + "\n"
    }

    /// What sourcing the file `env` would export, in an environment where `own` gives each variable's value.
    pub fn resolve(self, own: impl Fn(&str) -> Option<String>) -> Vec<(String, String)> {
        let own = |name: &str| own(name).filter(|value| !value.is_empty());
        let earlier = own("BELAY_DEFAULTS").unwrap_or_default();
        let is_users = |(name, value): &(&str, String)| {
            let is_service_link = *name == "MASTER_PORT" && value.contains("://");
            !is_service_link && !earlier.contains(&format!(" {name}={value};"))
        };
        let given = self.settings.iter().filter_map(|(name, _)| Some((*name, own(name)?)));
        let mut values: BTreeMap<_, _> = given.filter(is_users).collect();

        let mut defaults = String::new();
        for (name, fallback) in self.settings {
            if let Some(value) = fallback.filter(|_| !values.contains_key(name)).and_then(|it| it.value(&values)) {
                defaults += &format!(" {name}={value};");
                values.insert(name, value);
            }
        }

        let conf = own("PET_RDZV_CONF").and_then(|conf| match conf.strip_prefix("is_host=") {
            Some(ours) if earlier.contains(IS_HOST_NOTE) => Some(ours.split_once(',')?.1.to_owned()),
            _ => Some(conf),
        });
        let is_host = self.is_host.filter(|_| !conf.as_ref().is_some_and(|conf| conf.contains("is_host")));
        values.insert("BELAY_DEFAULTS", defaults + is_host.map_or("", |_| IS_HOST_NOTE));
        let options: Vec<_> = is_host.map(|is_host| format!("is_host={is_host}")).into_iter().chain(conf).collect();
        if !options.is_empty() {
            values.insert("PET_RDZV_CONF", options.join(","));
        }
        self.facts.into_iter().chain(values.into_iter().map(|(name, value)| (name.to_owned(), value))).collect()
    }
}

impl Fallback {
    /// The tests to add to an `if`, and the word to assign.
    fn shell(&self) -> (String, String) {
        match self {
            Self::Text(text) => (String::new(), quote(text)),
            Self::TextIf { text, unless, files } => {
                let unset = unless.iter().map(|other| format!(r#" && [ -z "${{{other}-}}" ]"#));
                (unset.chain(files.iter().map(|file| format!(" && [ -e {} ]", quote(file)))).collect(), quote(text))
            }
            Self::Follow(others) => (
                others.iter().map(|other| format!(r#" && [ -n "${{{other}-}}" ]"#)).collect(),
                format!(r#""${}""#, others.join(":$")),
            ),
        }
    }

    fn value(self, set: &BTreeMap<&str, String>) -> Option<String> {
        match self {
            Self::Text(text) => Some(text),
            Self::TextIf { text, unless, files } => {
                let unset = unless.iter().all(|other| !set.contains_key(other));
                (unset && files.iter().all(|file| Path::new(file).exists())).then_some(text)
            }
            Self::Follow(others) => {
                Some(others.iter().map(|other| set.get(other).cloned()).collect::<Option<Vec<_>>>()?.join(":"))
            }
        }
    }
}

/// UCX gets none of these, because naming only interfaces would keep it off RDMA.
fn interface_settings(table: &Table, me: Option<&Peer>) -> [(&'static str, Option<Fallback>); 3] {
    let nics = me.map(|peer| &peer.planes).or(table.own.as_ref());
    let nics: Vec<_> = table.planes.iter().filter_map(|plane| nics?.get(plane)).collect();
    let names = nics.iter().map(|nic| nic.interface.as_str()).collect::<Vec<_>>().join(",");
    let is_v6 = nics.first().and_then(|nic| nic.ips.first()).is_some_and(IpAddr::is_ipv6);
    let family = if is_v6 { "AF_INET6" } else { "AF_INET" };
    [
        // The user's own interface may have no address of this family, and NCCL would then find none.
        (
            "NCCL_SOCKET_FAMILY",
            Fallback::TextIf { text: family.into(), unless: &["NCCL_SOCKET_IFNAME"], files: Vec::new() },
        ),
        // Without the `=`, NCCL would take `rail1` to mean `rail10` too.
        ("NCCL_SOCKET_IFNAME", Fallback::Text(format!("={names}"))),
        ("GLOO_SOCKET_IFNAME", Fallback::Text(names)),
    ]
    .map(|(name, fallback)| (name, (!nics.is_empty()).then_some(fallback)))
}

/// One word for any POSIX shell, in which nothing expands.
fn quote(value: &str) -> String {
    format!("'{}'", value.replace('\0', "").replace('\'', r"'\''"))
}
