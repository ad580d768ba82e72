use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use tfwire::{Bytes, Call, CallId, Code, Error, Fetched, MAX_TENSORS, Message, Part, Peer, Result};
use tfwire_conformance::pattern;

use crate::harness::{Node, TIMEOUT, eventually};

type Answer = Result<Message<Fetched>>;

/// Two nodes. The callee echoes "echo", fails "fail", and passes any other call to the test.
struct Pair {
    caller: Node,
    callee: Node,
    peer: Peer,
    parked: Receiver<Call>,
    answers: (Sender<Answer>, Receiver<Answer>),
}

impl Pair {
    fn over(transport: &str) -> Self {
        let [caller, callee] = [(); 2].map(|()| Node::new(&[("TFWIRE_TRANSPORTS", transport)]));
        let (park, parked) = mpsc::channel();
        let handler = move |mut call: Call| match call.method() {
            "echo" => {
                let Message { note, tensors } = call.take_question();
                let part = |it: Fetched| Part { meta: it.meta, data: Bytes::from_owner(it.data) };
                call.answer(Message { note, tensors: tensors.into_iter().map(part).collect() });
            }
            "fail" => call.fail(long_error()),
            _ => _ = park.send(call),
        };
        callee.endpoint.take_calls(handler).unwrap();
        Self { peer: caller.connect(&callee), caller, callee, parked, answers: mpsc::channel() }
    }

    fn call(&self, method: &str, lane: u64, question: Message<Part>) -> CallId {
        let answers = self.answers.0.clone();
        self.peer.call(method, lane, question, move |answer| _ = answers.send(answer)).unwrap()
    }

    fn next_answer(&self) -> Answer {
        self.answers.1.recv_timeout(TIMEOUT).expect("the call completes")
    }

    fn next_call(&self) -> Call {
        self.parked.recv_timeout(TIMEOUT).expect("a call arrives")
    }
}

fn long_error() -> Error {
    Error { details: pattern(1, 100_000).into(), ..Code::OutOfRange.because("é".repeat(50_000)) }
}

fn message(note: impl Into<Bytes>, sizes: &[usize]) -> Message<Part> {
    let part = |&len: &usize| Part { meta: len.to_string().into(), data: pattern(len as u64, len).into() };
    Message { note: note.into(), tensors: sizes.iter().map(part).collect() }
}

/// A message too large for its header, and whether tfwire still holds it.
fn lent() -> (Message<Part>, impl Fn() -> bool) {
    let data: Arc<[u8]> = vec![7; 1 << 20].into();
    let weak = Arc::downgrade(&data);
    (Message::new(Bytes::from_owner(data)), move || weak.strong_count() > 0)
}

#[test]
fn notes_and_tensors_of_any_size_go_both_ways_and_only_tensors_are_counted() {
    for transport in ["shm", "tcp"] {
        let pair = Pair::over(transport);
        let many: Vec<_> = (0..3000).collect();
        let edge = (15_900..16_400).step_by(3).map(|len| (0, vec![len]));
        let cases = [(0, vec![]), (5, vec![0, 4]), (1 << 20, vec![3, 5 << 20, 1, 70_000]), (9, many)];
        let (mut bytes, mut count, mut calls) = (0, 0, 0);
        for (note, sizes) in cases.into_iter().chain(edge) {
            pair.call("echo", 0, message(pattern(9, note), &sizes));
            let answer = pair.next_answer().unwrap();
            assert!(answer.note == pattern(9, note) && answer.tensors.len() == sizes.len());
            for (tensor, &len) in answer.tensors.iter().zip(&sizes) {
                assert_eq!(
                    (&tensor.meta[..], tensor.data.as_ptr().addr() % 64),
                    (len.to_string().as_bytes(), 0)
                );
                assert!(*tensor.data == pattern(len as u64, len));
            }
            (bytes, count, calls) = (bytes + sizes.iter().sum::<usize>(), count + sizes.len(), calls + 1);
        }
        for node in [&pair.caller, &pair.callee] {
            let stats = &node.runtime.stats()[transport];
            assert_eq!([stats.bytes_sent, stats.bytes_received], [bytes as u64; 2]);
            assert_eq!([stats.tensors_sent, stats.tensors_received], [count as u64; 2]);
            assert_eq!(stats.peers["node"], stats.total);
        }
        let stats = &pair.caller.runtime.stats()[transport];
        assert_eq!([stats.calls, stats.call_latency.count], [calls; 2]);
    }
}

#[test]
fn an_error_arrives_as_it_was_given() {
    let pair = Pair::over("shm");
    pair.call("fail", 0, message("", &[]));
    assert!(pair.next_answer().unwrap_err() == long_error());
    pair.call("drop", 0, message("", &[]));
    drop(pair.next_call());
    assert_eq!(pair.next_answer().unwrap_err().code, Code::Aborted);
}

#[test]
fn what_is_past_a_limit_or_has_no_handler_is_refused() {
    let pair = Pair::over("shm");
    let refusal = |method: &str, question| pair.peer.call(method, 0, question, drop).unwrap_err().message;
    assert!(refusal("a\0b", message("", &[])).contains("no zero"));
    assert!(refusal("echo", message("", &vec![0; MAX_TENSORS + 1])).contains("the limit is 262144"));

    let (sender, receiver) = mpsc::channel();
    let back = pair.callee.connect(&pair.caller);
    back.call("echo", 0, message("", &[]), move |answer| _ = sender.send(answer)).unwrap();
    let error = receiver.recv_timeout(TIMEOUT).unwrap().unwrap_err();
    assert_eq!(error.message, r#"cannot fetch "tfwire/call echo" from node over shm: it takes no calls"#);
}

#[test]
fn a_lane_keeps_its_order_behind_large_calls() {
    let pair = Pair::over("tcp");
    let size = |number: usize| if number.is_multiple_of(5000) { 32 << 20 } else { 1 };
    (0..20_000).for_each(|number| _ = pair.call("echo", 7, message(number.to_string(), &[size(number)])));
    (0..20_000).for_each(|number| assert_eq!(pair.next_answer().unwrap().note, number.to_string()));
}

#[test]
fn a_lane_runs_one_call_at_a_time_and_holds_up_no_other() {
    let pair = Pair::over("shm");
    let _ids = [("first", 1), ("second", 1), ("free", 0), ("other", 2)]
        .map(|(method, lane)| pair.call(method, lane, message("", &[])));
    let calls = [(); 3].map(|()| pair.next_call());
    assert_eq!(calls.each_ref().map(Call::method), ["first", "free", "other"]);
    let [first, _free, _other] = calls;
    first.answer(message("", &[]));
    assert_eq!(pair.next_call().method(), "second");
}

#[test]
fn a_failure_takes_the_calls_behind_it_along_and_the_lane_goes_on() {
    let pair = Pair::over("shm");
    let _ids = ["first", "unseen", "unseen"].map(|method| pair.call(method, 1, message("", &[])));
    let error = Code::NotFound.because("no such op");
    pair.next_call().fail(error.clone());
    assert_eq!([(); 3].map(|()| pair.next_answer().unwrap_err()), [(); 3].map(|()| error.clone()));
    pair.call("later", 1, message("", &[]));
    assert_eq!(pair.next_call().method(), "later");
}

#[test]
fn hanging_up_or_vanishing_tells_the_callee_and_frees_both_messages() {
    for vanishes in [false, true] {
        let pair = Pair::over("shm");
        let (question, is_question_held) = lent();
        let id = pair.call("wait", 0, question);
        let (call, (sender, told)) = (pair.next_call(), mpsc::channel());
        let late = sender.clone();
        call.on_hang_up(move || sender.send(()).unwrap());
        if vanishes {
            pair.peer.close()
        } else {
            pair.peer.hang_up(id)
        }

        assert_eq!(
            pair.next_answer().unwrap_err().code,
            if vanishes { Code::Aborted } else { Code::Cancelled }
        );
        told.recv_timeout(TIMEOUT).expect("the callee is told");
        call.on_hang_up(move || late.send(()).unwrap());
        told.try_recv().expect("one that asks late is told at once");
        let (answer, is_answer_held) = lent();
        call.answer(answer);
        eventually("both are released", || !is_question_held() && !is_answer_held());
    }
}

#[test]
fn a_hang_up_at_any_moment_completes_once_and_leaves_nothing() {
    let pair = Pair::over("tcp");
    for delay in 0..300 {
        let (question, is_held) = lent();
        let id = pair.call("echo", delay % 2, question);
        std::thread::sleep(std::time::Duration::from_micros(delay * 10));
        pair.peer.hang_up(id);
        match pair.next_answer() {
            Ok(answer) => assert!(answer.note == vec![7; 1 << 20]),
            Err(error) => assert_eq!(error.code, Code::Cancelled),
        }
        eventually("the question is released", || !is_held());
    }
    assert!(pair.answers.1.try_recv().is_err());
    eventually("no answer is held", || pair.callee.runtime.pool().stats().tensors == 0);
}

#[test]
fn an_interrupted_call_completes_only_once_the_callee_has_ended_it() {
    let pair = Pair::over("shm");
    let id = pair.call("slow", 0, message("", &[]));
    let (call, (tell, told)) = (pair.next_call(), mpsc::channel());
    call.on_hang_up(move || tell.send(()).unwrap());
    pair.peer.interrupt(id);
    told.recv_timeout(TIMEOUT).unwrap();

    pair.call("echo", 0, message("overtakes", &[]));
    assert_eq!(pair.next_answer().unwrap().note, "overtakes");
    call.fail(Code::Cancelled.because("it has stopped"));
    assert_eq!(pair.next_answer().unwrap_err(), Code::Cancelled.because("it has stopped"));
}
