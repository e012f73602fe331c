//! The fields that this driver uses of the CSI messages and of the kubelet's plugin registration.
//! Protobuf skips the rest.

/// Any message whose fields do not matter, or are all left out.
#[derive(prost::Message)]
pub struct Empty {}

/// `pluginregistration.PluginInfo`.
#[derive(prost::Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

/// `pluginregistration.RegistrationStatus`.
#[derive(prost::Message)]
pub struct Registered {
    #[prost(bool, tag = "1")]
    pub plugin_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}

/// `csi.v1.GetPluginInfoResponse`.
#[derive(prost::Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub vendor_version: String,
}

/// `csi.v1.NodeGetInfoResponse`.
#[derive(prost::Message)]
pub struct NodeInfo {
    #[prost(string, tag = "1")]
    pub node_id: String,
}

/// `csi.v1.NodePublishVolumeRequest`.
#[derive(prost::Message)]
pub struct Publish {
    #[prost(string, tag = "4")]
    pub target_path: String,
    #[prost(bool, tag = "6")]
    pub readonly: bool,
    /// The volume's `volumeAttributes`, among others.
    #[prost(map = "string, string", tag = "8")]
    pub volume_context: std::collections::HashMap<String, String>,
}

/// `csi.v1.NodeUnpublishVolumeRequest`.
#[derive(prost::Message)]
pub struct Unpublish {
    #[prost(string, tag = "2")]
    pub target_path: String,
}
