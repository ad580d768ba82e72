//! The suite that every transport passes, and the one thing that is this transport's own.

use tfwire_api::Side;
use tfwire_conformance::{End, Rig, conformance};
use tfwire_unix::Unix;

conformance!(direct, Rig::new(Unix));
conformance!(through_the_table, Rig::through_table::<Unix>());

#[test]
fn only_the_holder_of_the_offer_is_admitted() {
    let transport = Rig::new(Unix).open();
    let mut listener = End::new(&*transport, Side::Listener);
    let offer = listener.link.offer().unwrap();
    let mut wrong_password = offer.clone();
    *wrong_password.last_mut().unwrap() ^= 1;

    for (offer, is_admitted) in [(wrong_password, false), (offer, true)] {
        let mut dialer = End::new(&*transport, Side::Dialer);
        dialer.link.connect(&offer, None).unwrap();
        assert_eq!(listener.link.is_connected(), Ok(is_admitted));
    }
}
