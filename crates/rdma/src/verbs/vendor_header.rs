//! Checks our table and layouts against `infiniband/verbs.h`, by having a C++ compiler assert each fact.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::Verbs;
use super::abi::*;

const PRELUDE: &str = "
#include <infiniband/verbs.h>
#include <stddef.h>
#include <type_traits>
#include <utility>
template <class Result, class... Arguments> std::index_sequence<sizeof(Arguments)...> sizes(Result (*)(Arguments...));
";

macro_rules! values {
    ($($ours:expr => $theirs:literal,)*) => { vec![$(format!("({}) == {}", $theirs, $ours)),*] };
}

macro_rules! layouts {
    ($($ours:ident $relation:tt $theirs:ident { $($field:ident: $($member:ident).+),* })*) => {
        vec![$(
            format!("{} {} sizeof({})", size_of::<$ours>(), stringify!($relation), stringify!($theirs)),
            $(field_fact(
                (offset_of!($ours, $field), size_of_field(|whole: &$ours| &whole.$field)),
                (stringify!($theirs), stringify!($($member).+)),
            ),)*
        )*]
    };
}

fn size_of_field<Whole, Field>(_: fn(&Whole) -> &Field) -> usize {
    size_of::<Field>()
}

fn field_fact((offset, size): (usize, usize), (whole, member): (&str, &str)) -> String {
    format!("offsetof({whole}, {member}) == {offset} && sizeof(std::declval<{whole}>().{member}) == {size}")
}

fn values() -> Vec<String> {
    values! {
        TRANSPORT_IB => "IBV_TRANSPORT_IB",
        FORK_DISABLED => "IBV_FORK_DISABLED",
        PORT_ACTIVE => "IBV_PORT_ACTIVE",
        LINK_LAYER_ETHERNET => "IBV_LINK_LAYER_ETHERNET",
        PORT_NEEDS_GRH => "IBV_QPF_GRH_REQUIRED",
        ACCESS_LOCAL_WRITE => "IBV_ACCESS_LOCAL_WRITE",
        ACCESS_REMOTE_WRITE => "IBV_ACCESS_REMOTE_WRITE",
        ACCESS_REMOTE_READ => "IBV_ACCESS_REMOTE_READ",
        ACCESS_RELAXED_ORDERING => "IBV_ACCESS_RELAXED_ORDERING",
        RELIABLE_CONNECTION => "IBV_QPT_RC",
        STATE_INIT => "IBV_QPS_INIT",
        STATE_READY_TO_RECEIVE => "IBV_QPS_RTR",
        STATE_READY_TO_SEND => "IBV_QPS_RTS",
        STATE_ERROR => "IBV_QPS_ERR",
        TO_INIT => "IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS",
        TO_READY_TO_RECEIVE => "IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN \
            | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER",
        TO_READY_TO_SEND => "IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN \
            | IBV_QP_MAX_QP_RD_ATOMIC",
        TO_ERROR => "IBV_QP_STATE",
        WRITE => "IBV_WR_RDMA_WRITE",
        WRITE_WITH_IMMEDIATE => "IBV_WR_RDMA_WRITE_WITH_IMM",
        READ => "IBV_WR_RDMA_READ",
        SIGNALED => "IBV_SEND_SIGNALED",
        INLINE => "IBV_SEND_INLINE",
        SUCCESS => "IBV_WC_SUCCESS",
        LOCAL_LENGTH_ERROR => "IBV_WC_LOC_LEN_ERR",
        LOCAL_PROTECTION_ERROR => "IBV_WC_LOC_PROT_ERR",
        FLUSHED => "IBV_WC_WR_FLUSH_ERR",
        REMOTE_INVALID_REQUEST => "IBV_WC_REM_INV_REQ_ERR",
        REMOTE_ACCESS_ERROR => "IBV_WC_REM_ACCESS_ERR",
    }
}

/// `<=` marks a struct of which we know only the start, and `>=` one with room to spare.
fn layouts() -> Vec<String> {
    layouts! {
        Device <= ibv_device { transport: transport_type }
        Context <= ibv_context {
            poll_cq: ops.poll_cq, req_notify_cq: ops.req_notify_cq, post_send: ops.post_send, post_recv: ops.post_recv
        }
        CompletionChannel <= ibv_comp_channel { fd: fd }
        Qp <= ibv_qp { number: qp_num }
        Mr == ibv_mr { lkey: lkey, rkey: rkey }
        DeviceAttributes == ibv_device_attr {
            max_reads_served: max_qp_rd_atom, max_reads_issued: max_qp_init_rd_atom, ports: phys_port_cnt
        }
        PortAttributes >= ibv_port_attr {
            state: state, mtu: active_mtu, gids: gid_tbl_len, pkeys: pkey_tbl_len, lid: lid, width: active_width,
            speed: active_speed, link_layer: link_layer, flags: flags
        }
        Gid == ibv_gid {}
        GlobalRoute == ibv_global_route {
            gid: dgid, source_gid_index: sgid_index, hop_limit: hop_limit, traffic_class: traffic_class
        }
        Path == ibv_ah_attr { route: grh, lid: dlid, service_level: sl, is_global: is_global, port: port_num }
        Capacity == ibv_qp_cap {
            sends: max_send_wr, receives: max_recv_wr, send_parts: max_send_sge, receive_parts: max_recv_sge,
            inline_bytes: max_inline_data
        }
        QpRecipe == ibv_qp_init_attr {
            send_cq: send_cq, receive_cq: recv_cq, capacity: cap, kind: qp_type, signals_all: sq_sig_all
        }
        QpAttributes == ibv_qp_attr {
            state: qp_state, mtu: path_mtu, receive_psn: rq_psn, send_psn: sq_psn, peer_number: dest_qp_num,
            access: qp_access_flags, path: ah_attr, pkey_index: pkey_index, reads_issued: max_rd_atomic,
            reads_served: max_dest_rd_atomic, not_ready_timer: min_rnr_timer, port: port_num, timeout: timeout,
            retries: retry_cnt, not_ready_retries: rnr_retry
        }
        Part == ibv_sge { address: addr, len: length, lkey: lkey }
        SendRequest == ibv_send_wr {
            id: wr_id, next: next, parts: sg_list, part_count: num_sge, opcode: opcode, flags: send_flags,
            immediate: imm_data, remote_address: wr.rdma.remote_addr, rkey: wr.rdma.rkey
        }
        ReceiveRequest == ibv_recv_wr { id: wr_id, next: next, parts: sg_list, part_count: num_sge }
        Completion == ibv_wc { id: wr_id, status: status, vendor_error: vendor_err, immediate: imm_data }
    }
}

#[test]
fn the_table_agrees_with_the_header() {
    if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
        let _ = writeln!(std::io::stderr(), "skipped the_table_agrees_with_the_header: libibverbs-dev is missing");
        return;
    }
    let functions = Verbs::SIGNATURES.iter().map(|(name, sizes)| {
        let sizes = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        format!("std::is_same_v<decltype(sizes(&{name})), std::index_sequence<{sizes}>>")
    });
    let facts = values().into_iter().chain(layouts()).chain(functions);
    let assertions: String = facts.map(|fact| format!("static_assert({fact}, \"{fact}\");\n")).collect();

    let mut command = Command::new("c++");
    command.args(["-std=c++17", "-fsyntax-only", "-x", "c++", "-"]);
    let mut compiler = command.stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all((PRELUDE.to_owned() + &assertions).as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
