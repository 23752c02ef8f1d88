//! Whatever reads as a request or a reply can be sent on, and read again.
#![no_main]

use memprofd::daemon::control::{MAX_REQUEST, Reply, Request, receive};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn read_all<Message: Serialize + DeserializeOwned>(mut stream: &[u8]) {
    while let Ok(Some(message)) = receive::<Message>(&mut stream, MAX_REQUEST) {
        let sent = serde_json::to_vec(&message).unwrap();
        let again: Message = receive(&mut sent.as_slice(), u64::MAX).unwrap().unwrap();
        assert_eq!(std::mem::discriminant(&again), std::mem::discriminant(&message));
    }
}

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    read_all::<Request>(stream);
    read_all::<Reply>(stream);
});
