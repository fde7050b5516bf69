INSERT INTO pgmill.inbox (consumer, message_id, applied_at) VALUES
	('book', 'done', '2027-01-02 17:14:45.864238+00'),
	('mail', 'done', '2027-01-02 17:14:45.899369+00'),
	('mail', 'dead', '2027-01-02 17:14:46.289092+00'),
	('mail', 'retrying', '2027-01-02 17:14:46.581807+00'),
	('mail', 'parked', '2027-01-02 17:14:46.788335+00'),
	('book', 'parked', '2027-01-02 17:14:46.788626+00'),
	('book', 'behind-parked', '2027-01-02 17:14:46.827127+00'),
	('mail', 'behind-parked', '2027-01-02 17:14:46.827409+00'),
	('book', 'refused', '2027-01-02 17:14:46.949778+00'),
	('mail', 'refused', '2027-01-02 17:14:46.950843+00'),
	('mail', 'running', '2027-01-02 17:14:48.194832+00');
INSERT INTO pgmill.outbox (id, created_at, due_at, topic, headers, payload, progress) OVERRIDING SYSTEM VALUE VALUES
	(7, '2027-01-02 17:14:46.870935+00', NULL, 'upgrade.placed', '{"messageId": "refused", "aggregateId": "e"}', '\x00ff72656675736564', '{"audit": {"due": "2027-01-02T17:14:51.335242+00:00", "error": "audit is busy", "claims": 2, "failures": 1}, "default": {"done": true, "claims": 2}}'),
	(10, '2027-01-02 17:14:50.457316+00', NULL, 'upgrade.placed', '{"messageId": "unsent", "aggregateId": "a"}', '\x00ff756e73656e74', NULL),
	(11, '2027-01-02 17:14:50.457316+00', '2027-01-02 18:14:50+00', 'upgrade.placed', '{"messageId": "delayed", "aggregateId": "h", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:50Z"}', '\x00ff64656c61796564', NULL),
	(5, '2027-01-02 17:14:46.73165+00', NULL, 'upgrade.placed', '{"messageId": "parked", "aggregateId": "d"}', '\x00ff7061726b6564', '{"audit": {"due": "infinity", "error": "audit refuses it", "claims": 2, "parked": "2027-01-02T17:14:46.789791+00:00", "attempts": 1, "failures": 1, "confirmed": 3}, "default": {"done": true, "claims": 2}}'),
	(6, '2027-01-02 17:14:46.73165+00', NULL, 'upgrade.placed', '{"messageId": "behind-parked", "aggregateId": "d"}', '\x00ff626568696e642d7061726b6564', '{"audit": {"due": "2027-01-02T17:14:46.790375+00:00", "claims": 2}, "default": {"done": true, "claims": 2}}');
INSERT INTO pgmill.sql_dead_letters (service, "offset", uuid, created_at, payload, metadata, topic, attempts, reason) VALUES
	('upgrade-shop', 2, 'dead', '2027-01-02 17:14:46.521682+00', '\x00ff64656164', '{"messageId":"dead","aggregateId":"b"}', 'upgrade.placed', 1, 'no such order');
INSERT INTO pgmill.sql_messages ("offset", uuid, created_at, payload, metadata, transaction_id, topic, service) OVERRIDING SYSTEM VALUE VALUES
	(1, 'done', '2027-01-02 17:14:45.711026+00', '\x00ff646f6e65', '{"messageId":"done","aggregateId":"a"}', '856', 'upgrade.placed', NULL),
	(2, 'dead', '2027-01-02 17:14:46.186558+00', '\x00ff64656164', '{"messageId":"dead","aggregateId":"b"}', '893', 'upgrade.placed', NULL),
	(3, 'retrying', '2027-01-02 17:14:46.520402+00', '\x00ff7265747279696e67', '{"messageId":"retrying","aggregateId":"c"}', '929', 'upgrade.placed', NULL),
	(4, 'behind-retrying', '2027-01-02 17:14:46.520402+00', '\x00ff626568696e642d7265747279696e67', '{"messageId":"behind-retrying","aggregateId":"c"}', '929', 'upgrade.placed', NULL),
	(5, 'parked', '2027-01-02 17:14:46.770116+00', '\x00ff7061726b6564', '{"messageId":"parked","aggregateId":"d"}', '965', 'upgrade.placed', NULL),
	(6, 'behind-parked', '2027-01-02 17:14:46.770116+00', '\x00ff626568696e642d7061726b6564', '{"messageId":"behind-parked","aggregateId":"d"}', '965', 'upgrade.placed', NULL),
	(7, 'refused', '2027-01-02 17:14:46.896155+00', '\x00ff72656675736564', '{"messageId":"refused","aggregateId":"e"}', '988', 'upgrade.placed', NULL),
	(8, 'unrouted', '2027-01-02 17:14:47.038011+00', '\x00ff756e726f75746564', '{"messageId":"unrouted","aggregateId":"u"}', '1014', 'upgrade.returned', NULL),
	(9, 'running', '2027-01-02 17:14:48.181049+00', '\x00ff72756e6e696e67', '{"messageId":"running","aggregateId":"f"}', '1144', 'upgrade.placed', NULL),
	(10, 'waiting', '2027-01-02 17:14:50.431816+00', '\x00ff77616974696e67', '{"messageId":"waiting","aggregateId":"a"}', '1184', 'upgrade.placed', NULL),
	(11, 'waiting-json', '2027-01-02 17:14:50.431816+00', '\x7b22746f74616c223a2031327d', '{"messageId":"waiting-json","aggregateId":"j","contentType":"application/json"}', '1184', 'upgrade.placed', NULL),
	(12, 'done', '2027-01-02 17:14:50.431816+00', '\x00ff646f6e65', '{"messageId":"done","aggregateId":"a"}', '1184', 'upgrade.placed', NULL);
INSERT INTO pgmill.sql_positions (topic, service, "position", pending) VALUES
	('upgrade.placed', 'upgrade-billing', 0, '{}'),
	('upgrade.placed', 'upgrade-shop', 9, '{3,4,9}');
INSERT INTO pgmill.sql_services (service, owner, lease_until) VALUES
	('upgrade-billing', '', '-infinity'),
	('upgrade-shop', '01a2d765-8980-7882-bc27-50b7b1b3a07c', '2027-01-02 17:15:15.527342+00');
INSERT INTO public.effects (n, consumer, id) OVERRIDING SYSTEM VALUE VALUES
	(1, 'audit', 'done'),
	(2, 'book', 'done'),
	(3, 'mail', 'done'),
	(4, 'audit', 'dead'),
	(5, 'mail', 'dead'),
	(6, 'audit', 'retrying'),
	(7, 'audit', 'behind-retrying'),
	(8, 'mail', 'retrying'),
	(9, 'mail', 'parked'),
	(10, 'book', 'parked'),
	(11, 'book', 'behind-parked'),
	(12, 'mail', 'behind-parked'),
	(13, 'book', 'refused'),
	(14, 'mail', 'refused'),
	(15, 'audit', 'unrouted'),
	(16, 'audit', 'running'),
	(17, 'mail', 'running');
SELECT pg_catalog.setval('pgmill.outbox_id_seq', 11, true);
SELECT pg_catalog.setval('pgmill.sql_messages_offset_seq', 12, true);
SELECT pg_catalog.setval('public.effects_n_seq', 17, true);
