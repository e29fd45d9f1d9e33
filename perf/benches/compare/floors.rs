//! The least that each piece of work can cost: its system calls, behind a bare TCP round trip.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use sbx_perf::time;
use sbx_perf::work::{MIB, bare_spawn};

pub type Contender<'a> = Box<dyn FnMut() -> Duration + 'a>;

const BUFFER_BYTES: usize = 256 << 10;

/// With plain reads and writes, as any server that looks at the bytes has to.
fn pass(mut from: impl Read, to: &mut impl Write, mut bytes: usize, buffer: &mut [u8]) {
    while bytes > 0 {
        let read = from.read(&mut buffer[..bytes.min(BUFFER_BYTES)]).unwrap();
        assert!(read > 0);
        to.write_all(&buffer[..read]).unwrap();
        bytes -= read;
    }
}

/// A thread that runs `serve` for each request. That takes `sent` bytes, and gives `answered`.
fn remote(
    (sent, answered): (usize, usize),
    mut serve: impl FnMut(&mut TcpStream, &mut [u8]) + Send + 'static,
) -> Contender<'static> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut callee = listener.accept().unwrap().0;
    [&caller, &callee].iter().for_each(|end| end.set_nodelay(true).unwrap());
    std::thread::spawn(move || {
        let mut buffer = vec![0; BUFFER_BYTES];
        while callee.read_exact(&mut [0]).is_ok() {
            serve(&mut callee, &mut buffer);
        }
    });
    let (request, mut buffer) = (vec![b'x'; 1 + sent], vec![0; BUFFER_BYTES]);
    Box::new(move || {
        time(|| {
            caller.write_all(&request).unwrap();
            pass(&caller, &mut io::sink(), answered, &mut buffer);
        })
    })
}

fn remote_call(mut work: impl FnMut() + Send + 'static) -> Contender<'static> {
    remote((0, 1), move |caller, _| {
        work();
        caller.write_all(&[0]).unwrap();
    })
}

pub fn round_trip() -> Contender<'static> {
    remote_call(|| ())
}

pub fn spawn() -> Contender<'static> {
    remote_call(bare_spawn)
}

pub fn list(dir: &Path) -> Contender<'static> {
    let dir = dir.to_owned();
    remote_call(move || {
        fs::read_dir(&dir).unwrap().for_each(|entry| drop(entry.unwrap().metadata()))
    })
}

pub fn read(file: &Path, bytes: usize) -> Contender<'static> {
    let file = file.to_owned();
    remote((0, bytes), move |caller, buffer| {
        pass(File::open(&file).unwrap(), caller, bytes, buffer)
    })
}

pub fn write(file: &Path, bytes: usize) -> Contender<'static> {
    let file = file.to_owned();
    remote((bytes, 1), move |caller, buffer| {
        pass(&*caller, &mut File::create(&file).unwrap(), bytes, buffer);
        caller.write_all(&[0]).unwrap();
    })
}

pub fn stdout(file: &Path) -> Contender<'static> {
    let file = file.to_owned();
    remote((0, 64 * MIB), move |caller, buffer| {
        let mut cat = Command::new("cat").arg(&file).stdout(Stdio::piped()).spawn().unwrap();
        pass(cat.stdout.take().unwrap(), caller, 64 * MIB, buffer);
        cat.wait().unwrap();
    })
}
