//! Unique ids.

use super::{new_id, settings};
use crate::UniqueId;
use crate::id::Venue;

#[test]
fn survives_as_bytes_and_as_text() {
    let id = UniqueId::local().unwrap();
    assert_eq!(UniqueId::from_bytes(id.as_bytes()), Ok(id));
    assert_eq!(format!(" {}\r\n", id.to_string().to_uppercase()).parse(), Ok(id));
    assert!(id.to_string()[1..].parse::<UniqueId>().is_err());
    assert_ne!(id, UniqueId::local().unwrap());
    assert_ne!(id.derive("a", 0), id.derive("a", 1));
    assert_ne!(id.derive("a", 0), id.derive("b", 0));
}

#[test]
fn every_flipped_bit_is_noticed() {
    let id = UniqueId::local().unwrap();
    for bit in 0..8 * UniqueId::BYTES {
        let mut bytes = *id.as_bytes();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(UniqueId::from_bytes(&bytes).unwrap_err().message().contains("damaged"));
    }
}

#[test]
fn another_version_is_told_apart() {
    let mut bytes = *UniqueId::local().unwrap().as_bytes();
    bytes[8] += 1;
    let checksum = blake3::hash(&bytes[..120]);
    bytes[120..].copy_from_slice(&checksum.as_bytes()[..8]);
    let refusal = UniqueId::from_bytes(&bytes).unwrap_err().to_string();
    assert!(refusal.contains("(commId) was made by another version of oxccl: its wire version is 2"), "{refusal}");
}

#[test]
fn ids_share_one_matchmaker_but_no_secret() {
    let [first, second] = [(); 2].map(|()| new_id());
    assert!(matches!(first.venue(), Venue::Maker(_)) && first.venue() == second.venue());
    assert_ne!(first.key("any"), second.key("any"));
    assert_eq!(first.localized().key("any"), first.key("any"));
}

#[test]
fn an_address_gives_one_id_for_each_secret() {
    let id = |address, secret| {
        let settings = settings(&[("NCCL_COMM_ID", address), ("OXCCL_SECRET", secret)]).socket;
        UniqueId::for_job("", settings.comm_id.as_ref(), &settings).unwrap()
    };
    assert_eq!(id("node1:5000", "a"), id("Node1:5000", "a"));
    for other in [id("node1:5000", "b"), id("node1:5001", "a"), id("node2:5000", "a")] {
        assert!(
            other.key("any") != id("node1:5000", "a").key("any") && other.ticket() != id("node1:5000", "a").ticket()
        );
    }
    let longest = format!("{}:65535", "n".repeat(70));
    assert!(matches!(id(&longest, "").venue(), Venue::Address { .. }));
}

#[test]
fn an_id_of_nccls_is_named_as_such() {
    let refusal = |start: &str| format!("{start:0<256}").parse::<UniqueId>().unwrap_err().to_string();
    // From NCCL 2.32.7's `ncclGetUniqueId`; the last two with `NCCL_COMM_ID` set.
    for (id, address) in [
        ("ca987a3ed59125c70200d7777f000001", "127.0.0.1:55159"),
        ("8002800280028002020013887f000001", "127.0.0.1:5000"),
        ("80028002800280020a0013880000000000000000000000000000000000000001", "[::1]:5000"),
    ] {
        assert!(refusal(id).contains(&format!("made by NVIDIA's NCCL or AMD's RCCL, at {address},")), "{id}");
    }
    assert!(refusal("").contains("unset or damaged"));
    assert!(refusal(&"02001388".repeat(32)).contains("unset or damaged"));
}
