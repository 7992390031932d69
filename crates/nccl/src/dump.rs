//! RCCL's one function with C++ linkage, without which PyTorch for ROCm does not load.

use std::ffi::{c_int, c_void};

use crate::export::enter;
use crate::handle::Handle;

/// `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&)`. Like RCCL's, it leaves the map as it is.
/// Our own record of calls is the flight recorder.
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIc\
    EEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
extern "C" fn dump(comm: Handle, _map: *mut c_void) -> c_int {
    enter::<()>("ncclCommDump", || comm.hold().map(drop))
}
