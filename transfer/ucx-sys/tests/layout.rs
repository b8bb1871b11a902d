use std::{collections::BTreeSet, fmt::Write, process::Command};

use baton_ucx_sys::{CONSTANTS, FIELDS};

#[test]
fn every_field_and_constant_is_as_the_c_headers_have_it() {
    let mut claims = BTreeSet::new();
    for (name, value) in CONSTANTS {
        claims.insert(format!("{name} == {value}"));
    }
    for (owner, field, offset, size) in FIELDS {
        claims.insert(format!("offsetof({owner}, {field}) == {offset}"));
        claims.insert(format!("sizeof((({owner} *)0)->{field}) == {size}"));
        claims.insert(format!("sizeof({owner}) <= 8 + 32 * 8"));
    }
    let mut source = String::from("#include <stddef.h>\n#include <ucp/api/ucp.h>\n");
    for claim in claims {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }

    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let compiled = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}
