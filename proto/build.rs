fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["baton.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(descriptors)?)
}
