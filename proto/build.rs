fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["baton.proto"], ["proto"])?;
    let mut builder =
        tonic_prost_build::configure().btree_map(".").boxed(".baton.v1.GenerateReply.origin");
    for recorded in ["Sampling", "Grammar", "Reuse"] {
        let derives = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
        builder = builder.type_attribute(format!(".baton.v1.{recorded}"), derives);
    }
    Ok(builder.compile_fds(descriptors)?)
}
