//! One communicator's use of a plugin: starting it, choosing a device, and the calls that make connections.

use std::ffi::c_int;
use std::path::Path;
use std::sync::{Arc, Mutex};

use oxccl_core::{Direction, Result, ensure, log};

use crate::abi::{self, Address, Code, Config, Opaque, Properties};
use crate::connection::Connection;
use crate::control::FRAME_BYTES;
use crate::library::{Plugin, text};
use crate::lock;
use crate::logger::logger;
use crate::worker::{OnGpu, Worker};

/// It outlives its listeners and connections.
pub struct Context {
    pub plugin: &'static Plugin,
    pub device: Device,
    /// What `init` gave, from version 11.
    raw: Opaque,
    /// The plugin may keep its address.
    config: Box<Mutex<Config>>,
    pub worker: Worker,
}

#[derive(Clone, Default)]
pub struct Device {
    index: c_int,
    pub name: String,
    pci_path: String,
    pub memory_kinds: c_int,
    pub megabits_per_s: c_int,
    needs_kernels: bool,
    pub max_send_bytes: usize,
}

impl Context {
    pub fn open(
        plugin: &'static Plugin,
        nearest: &[Vec<String>],
        communicator: u64,
        on_gpu: Option<OnGpu>,
    ) -> Result<Arc<Self>> {
        let (worker, config) = (Worker::start(on_gpu)?, Box::new(Mutex::new(Config::DEFAULT)));
        let raw = worker.run(|| init(plugin, communicator, &mut lock(&config)))?;
        let mut context = Self { plugin, device: Device::default(), raw, config, worker };
        let devices = context.worker.run(|| devices(plugin))?;
        let name = &plugin.name;
        ensure!(!devices.is_empty(), Unsupported, "the network plugin {name} has no device");
        let near = nearest.iter().flatten().find_map(|path| devices.iter().find(|device| device.is_at(path)));
        context.device = near.unwrap_or(&devices[0]).clone();
        let Device { needs_kernels, max_send_bytes: limit, memory_kinds, .. } = context.device;
        ensure!(!needs_kernels, Unsupported, "the network plugin {name} needs NCCL's kernels to unpack its data");
        ensure!(memory_kinds & abi::HOST != 0, Unsupported, "the network plugin {name} takes no host memory");
        ensure!(limit >= FRAME_BYTES, Unsupported, "the network plugin {name} sends only {limit} bytes at once");
        Ok(Arc::new(context))
    }

    /// [`Plugin::call`] on the worker.
    pub fn call(&self, function: &str, call: impl FnOnce() -> Code + Send) -> Result<()> {
        self.worker.run(|| self.plugin.call(function, call))
    }

    pub fn listen(self: &Arc<Self>) -> Result<(Listener, Address)> {
        let Plugin { table, version, name, .. } = self.plugin;
        let (mut address, mut raw) = (Address::default(), Opaque::NULL);
        // SAFETY: the form is the version's, and the pointers are to locals.
        self.call("listen", || unsafe {
            match version {
                ..11 => (table.listen.v6)(self.device.index, &mut address, &mut raw),
                11.. => (table.listen.v11)(self.raw, self.device.index, &mut address, &mut raw),
            }
        })?;
        ensure!(raw != Opaque::NULL, System, "listen of the network plugin {name} gave nothing to accept on");
        Ok((Listener { context: self.clone(), raw }, address))
    }

    /// One step. Until it gives a connection, it is called again with the same `address`, in the same place.
    pub fn connect(self: &Arc<Self>, address: &mut Address) -> Result<Option<Connection>> {
        let Plugin { table, version, .. } = self.plugin;
        let (device, mut raw, mut offload) = (self.device.index, Opaque::NULL, Opaque::NULL);
        // SAFETY: the form is the version's, and the address is one that the same network has made.
        self.call("connect", || unsafe {
            match version {
                ..7 => (table.connect.v6)(device, address, &mut raw),
                7..10 => (table.connect.v7)(device, address, &mut raw, &mut offload),
                10 => (table.connect.v10)(device, &mut *lock(&self.config), address, &mut raw, &mut offload),
                11.. => (table.connect.v11)(self.raw, device, address, &mut raw, &mut offload),
            }
        })?;
        Ok(raw.if_ready().map(|raw| Connection::new(self.clone(), raw, Direction::Send)))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(finalize) = self.plugin.table.finalize {
            let _started = lock(&self.plugin.started);
            // SAFETY: everything that was made from it has been closed.
            ignore(self.call("finalize", || unsafe { finalize(self.raw) }));
        }
    }
}

/// Where one connection comes in.
pub struct Listener {
    context: Arc<Context>,
    raw: Opaque,
}

impl Listener {
    /// One step, until it gives the connection.
    pub fn accept(&mut self) -> Result<Option<Connection>> {
        let plugin = self.context.plugin;
        let (mut raw, mut offload) = (Opaque::NULL, Opaque::NULL);
        // SAFETY: the form is the version's, and the listener is open.
        self.context.call("accept", || unsafe {
            match plugin.version {
                ..7 => (plugin.table.accept.v6)(self.raw, &mut raw),
                7.. => (plugin.table.accept.v7)(self.raw, &mut raw, &mut offload),
            }
        })?;
        Ok(raw.if_ready().map(|raw| Connection::new(self.context.clone(), raw, Direction::Recv)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let plugin = self.context.plugin;
        // SAFETY: it is open, and is not used again.
        ignore(self.context.call("closeListen", || unsafe { (plugin.table.close_listen)(self.raw) }));
    }
}

/// For the failure of a call that frees something, about which nothing can be done.
pub fn ignore(outcome: Result<()>) {
    if let Err(error) = outcome {
        log!(Net, "NET/Plugin: {error}");
    }
}

/// From version 11 a plugin is started for each communicator, and before that once a process.
fn init(plugin: &Plugin, communicator: u64, config: &mut Config) -> Result<Opaque> {
    extern "C" fn no_profiler(_: *mut Opaque, _: c_int, _: Opaque, _: i64, _: Opaque) -> Code {
        0
    }
    let (mut started, mut raw) = (lock(&plugin.started), Opaque::NULL);
    // SAFETY: the form is the version's, and the configuration outlives the context.
    let mut init = || unsafe {
        match plugin.version {
            ..10 => (plugin.table.init.v6)(logger),
            10 => (plugin.table.init.v10)(logger, no_profiler),
            11.. => (plugin.table.init.v11)(&mut raw, communicator, config, logger, no_profiler),
        }
    };
    // A plugin that has once failed to start is left alone, as NCCL leaves it.
    if started.as_ref().is_none_or(|earlier| earlier.is_ok() && plugin.version >= 11) {
        *started = Some(plugin.call("init", &mut init));
    }
    started.clone().unwrap_or(Ok(())).map(|()| raw)
}

fn devices(plugin: &Plugin) -> Result<Vec<Device>> {
    let (mut count, _started) = (0, lock(&plugin.started));
    // SAFETY: the plugin has started.
    plugin.call("devices", || unsafe { (plugin.table.devices)(&mut count) })?;
    let device = |index| match plugin.version {
        ..8 => Device::ask(plugin, index, None::<abi::PropertiesV6>),
        8 => Device::ask(plugin, index, None::<abi::PropertiesV8>),
        9..12 => Device::ask(plugin, index, None::<abi::PropertiesV9>),
        12.. => Device::ask(plugin, index, None::<abi::PropertiesV12>),
    };
    (0..count).map(device).collect()
}

impl Device {
    fn ask<const FLAGS: usize, const FUSED: usize>(
        plugin: &Plugin,
        index: c_int,
        _layout: Option<Properties<FLAGS, FUSED>>,
    ) -> Result<Self> {
        // SAFETY: it holds numbers and pointers only.
        let mut properties: Properties<FLAGS, FUSED> = unsafe { std::mem::zeroed() };
        // SAFETY: the layout is the version's.
        let ask = || unsafe { (plugin.table.get_properties)(index, (&raw mut properties).cast()) };
        plugin.call("getProperties", ask)?;
        // SAFETY: each is null or a C string.
        let [name, pci_path] = [properties.name, properties.pci_path].map(|string| unsafe { text(string) });
        let limit = if plugin.version < 9 { usize::MAX } else { properties.max_send_bytes };
        Ok(Self {
            index,
            name,
            pci_path,
            memory_kinds: properties.memory_kinds,
            megabits_per_s: properties.megabits_per_s,
            needs_kernels: properties.offload != 0,
            max_send_bytes: limit.min(abi::MAX_SEND_BYTES),
        })
    }

    /// A plugin may give any path that leads to the device, whose own name is its PCI address.
    fn is_at(&self, path: &str) -> bool {
        let own = Path::new(&self.pci_path);
        let own = own.canonicalize().unwrap_or_else(|_| own.into());
        own.file_name().is_some_and(|address| Some(address) == Path::new(path).file_name())
    }
}
