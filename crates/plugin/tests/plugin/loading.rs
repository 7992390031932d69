//! Which plugin and device are chosen, and what is said when there is none.

use std::fs;

use oxccl_core::{Error, ErrorKind};

use crate::toy::{NEWEST, Toy, VERSIONS, compile, open, settings};

#[track_caller]
fn refusal(variables: &[(&str, &str)], kind: ErrorKind, words: &[&str]) -> Error {
    let error = open(variables).err().expect("it is refused");
    assert!(error.kind() == kind && words.iter().all(|word| error.message().contains(word)), "{error:?}");
    error
}

#[test]
fn the_nearest_device_is_taken_in_every_version() {
    let [first, second, other] =
        ["9990:11:00.0", "9990:21:00.0", "9990:31:00.0"].map(|address| format!("/sys/devices/pci9990:00/{address}"));
    for version in VERSIONS {
        let toy = Toy::new(version);
        for (nearest, device) in [
            (vec![], 0),
            (vec![vec![other.clone()]], 0),
            (vec![vec![other.clone()], vec![first.clone()], vec![second.clone()]], 1),
            (vec![vec![second.clone(), first.clone()]], 2),
        ] {
            let (name, transport) =
                oxccl_plugin::open(&settings(&[("NCCL_NET_PLUGIN", toy.name())]), &nearest, 77, None).unwrap();
            assert_eq!(name, "Toy");
            assert_eq!(transport.describe(), format!("Toy (plugin v{version}, toy{device})"));
            assert_eq!(transport.megabytes_per_s(), (device > 0).then_some(12_500 * device));
            oxccl_contract::connect(&*transport, &*transport);
            assert_eq!(toy.count("device"), i64::from(device));
        }
        let expected = if version >= 11 { [4, 77] } else { [1, 0] };
        assert_eq!([toy.count("inits"), toy.count("communicator")], expected, "version {version}");
    }
}

#[test]
fn a_list_is_tried_in_order() {
    let (broken, older, newer) = (Toy::new(NEWEST).with("init", 0), Toy::new(8), Toy::new(NEWEST));
    let list = format!("nowhere, {},,{} ,{}", broken.name(), older.name(), newer.name());
    assert!(open(&[("NCCL_NET_PLUGIN", &list)]).unwrap().1.describe().contains("v8"));
    assert_eq!([broken, older, newer].map(|toy| toy.count("inits")), [1, 1, 0]);
}

#[test]
fn nccl_net_must_name_its_network() {
    let toy = Toy::new(NEWEST);
    refusal(&[("NCCL_NET_PLUGIN", toy.name()), ("NCCL_NET", "Socket")], ErrorKind::Unsupported, &["Toy", "Socket"]);
    assert_eq!(toy.count("inits"), 0);
    assert!(open(&[("NCCL_NET_PLUGIN", toy.name()), ("NCCL_NET", "tOY")]).is_ok());
}

#[test]
fn none_means_none() {
    for none in ["none", "NONE", " None "] {
        refusal(&[("NCCL_NET_PLUGIN", none)], ErrorKind::Unsupported, &["NCCL_NET_PLUGIN is none"]);
    }
}

#[test]
fn a_named_plugin_that_cannot_be_loaded_is_an_error() {
    let refused = |name: &str, words: &[&str]| {
        let error = refusal(&[("NCCL_NET_PLUGIN", name)], ErrorKind::InvalidUsage, words);
        assert!(error.message().starts_with(&format!("NCCL_NET_PLUGIN={name} is not valid")), "{error}");
    };
    refused("nowhere", &["libnccl-net-nowhere.so", "No such file"]);
    refused(",", &["names no library"]);
    refused("STATIC_PLUGIN", &["has none of ncclNetPlugin_v6 to v12"]);

    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = folder.path().join("source.c");
    for (name, code, words) in [
        ("old.so", "void *ncclNetPlugin_v5[17];", "has none of ncclNetPlugin_v6 to v12"),
        ("hollow.so", "void *ncclNetPlugin_v8[19] = {\"Hollow\"};", "has no init"),
        ("needy.so", "void lacking(void); void call(void) { lacking(); }", "undefined symbol: lacking"),
    ] {
        fs::write(&source, code).unwrap();
        compile(std::slice::from_ref(&source), 0, &folder.path().join(name));
        refused(folder.path().join(name).to_str().unwrap(), &[name, words]);
    }
    refused(source.to_str().unwrap(), &["source.c"]);
}

#[test]
fn a_plugin_that_cannot_serve_is_passed_over_with_the_reason() {
    for (switch, value, words) in [
        ("init", 0, "init of the network plugin Toy failed with a system error: init was told to fail, 100% of 2.5"),
        ("getProperties", 1, "getProperties of the network plugin Toy failed"),
        ("listen", 0, "listen was told to fail"),
        ("devices", 0, "has no device"),
        ("offload", 1, "needs NCCL's kernels"),
        ("memory_kinds", 2, "takes no host memory"),
        ("max_send_bytes", 4096, "sends only 4096 bytes"),
    ] {
        for version in [9, NEWEST] {
            let toy = Toy::new(version).with(switch, value);
            for _ in 0..2 {
                refusal(&[("NCCL_NET_PLUGIN", toy.name())], ErrorKind::Unsupported, &[words]);
            }
        }
    }
}
