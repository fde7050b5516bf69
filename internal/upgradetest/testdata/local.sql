INSERT INTO pgmill.inbox (consumer, message_id, applied_at) VALUES
	('mail', 'done', '2027-01-02 17:14:45.064543+00'),
	('book', 'done', '2027-01-02 17:14:45.065692+00'),
	('mail', 'dead', '2027-01-02 17:14:45.28506+00'),
	('mail', 'retrying', '2027-01-02 17:14:45.524007+00'),
	('book', 'parked', '2027-01-02 17:14:45.660277+00'),
	('mail', 'parked', '2027-01-02 17:14:45.660385+00'),
	('mail', 'behind-parked', '2027-01-02 17:14:45.822488+00'),
	('book', 'behind-parked', '2027-01-02 17:14:45.823028+00'),
	('mail', 'refused', '2027-01-02 17:14:46.098631+00'),
	('book', 'refused', '2027-01-02 17:14:46.099255+00'),
	('mail', 'running', '2027-01-02 17:14:47.604246+00');
INSERT INTO pgmill.outbox (id, created_at, due_at, topic, headers, payload, progress) OVERRIDING SYSTEM VALUE VALUES
	(7, '2027-01-02 17:14:46.036958+00', NULL, 'upgrade.placed', '{"messageId": "refused", "aggregateId": "e"}', '\x00ff72656675736564', '{"audit": {"due": "2027-01-02T17:14:50.704753+00:00", "error": "audit is busy", "claims": 2, "failures": 1}, "default": {"done": true, "claims": 2}}'),
	(2, '2027-01-02 17:14:45.193175+00', NULL, 'upgrade.placed', '{"messageId": "dead", "aggregateId": "b"}', '\x00ff64656164', '{"audit": {"done": true, "claims": 2}, "default": {"due": "infinity", "error": "no such order", "claims": 2, "parked": "2027-01-02T17:14:45.375579+00:00", "attempts": 1, "failures": 1, "confirmed": 3}}'),
	(9, '2027-01-02 17:14:47.491792+00', NULL, 'upgrade.placed', '{"messageId": "running", "aggregateId": "f"}', '\x00ff72756e6e696e67', '{"audit": {"done": true, "claims": 2}, "default": {"due": "2027-01-02T17:15:02.534447+00:00", "claims": 1}}'),
	(10, '2027-01-02 17:14:49.838994+00', NULL, 'upgrade.placed', '{"messageId": "unsent", "aggregateId": "a"}', '\x00ff756e73656e74', NULL),
	(11, '2027-01-02 17:14:49.838994+00', '2027-01-02 18:14:49+00', 'upgrade.placed', '{"messageId": "delayed", "aggregateId": "h", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:49Z"}', '\x00ff64656c61796564', NULL),
	(12, '2027-01-02 17:14:49.845477+00', NULL, 'upgrade.placed', '{"messageId": "done", "aggregateId": "a"}', '\x00ff646f6e65', NULL),
	(3, '2027-01-02 17:14:45.375318+00', NULL, 'upgrade.placed', '{"messageId": "retrying", "aggregateId": "c"}', '\x00ff7265747279696e67', '{"audit": {"done": true, "claims": 2}, "default": {"due": "2027-01-02T18:12:20.982694+00:00", "error": "out of stock", "claims": 2, "attempts": 1, "failures": 1, "confirmed": 3}}'),
	(4, '2027-01-02 17:14:45.375318+00', NULL, 'upgrade.placed', '{"messageId": "behind-retrying", "aggregateId": "c"}', '\x00ff626568696e642d7265747279696e67', '{"audit": {"done": true, "claims": 2}, "default": {"due": "2027-01-02T17:14:45.837007+00:00", "claims": 2}}'),
	(5, '2027-01-02 17:14:45.606605+00', NULL, 'upgrade.placed', '{"messageId": "parked", "aggregateId": "d"}', '\x00ff7061726b6564', '{"audit": {"due": "infinity", "error": "audit refuses it", "claims": 2, "parked": "2027-01-02T17:14:45.690793+00:00", "attempts": 1, "failures": 1, "confirmed": 3}, "default": {"done": true, "claims": 2}}'),
	(6, '2027-01-02 17:14:45.606605+00', NULL, 'upgrade.placed', '{"messageId": "behind-parked", "aggregateId": "d"}', '\x00ff626568696e642d7061726b6564', '{"audit": {"due": "2027-01-02T17:14:45.691595+00:00", "claims": 2}, "default": {"done": true, "claims": 2}}');
INSERT INTO public.effects (n, consumer, id) OVERRIDING SYSTEM VALUE VALUES
	(1, 'audit', 'done'),
	(2, 'mail', 'done'),
	(3, 'book', 'done'),
	(4, 'audit', 'dead'),
	(5, 'mail', 'dead'),
	(6, 'audit', 'retrying'),
	(7, 'audit', 'behind-retrying'),
	(8, 'mail', 'retrying'),
	(9, 'book', 'parked'),
	(10, 'mail', 'parked'),
	(11, 'book', 'behind-parked'),
	(12, 'mail', 'behind-parked'),
	(13, 'book', 'refused'),
	(14, 'mail', 'refused'),
	(15, 'audit', 'unrouted'),
	(16, 'audit', 'running'),
	(17, 'mail', 'running');
SELECT pg_catalog.setval('pgmill.outbox_id_seq', 12, true);
SELECT pg_catalog.setval('public.effects_n_seq', 17, true);
