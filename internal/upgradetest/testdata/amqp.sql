INSERT INTO pgmill.inbox (consumer, message_id, applied_at) VALUES
	('book', 'done', '2027-01-02 17:14:46.488368+00'),
	('mail', 'done', '2027-01-02 17:14:46.547652+00'),
	('mail', 'dead', '2027-01-02 17:14:46.64873+00'),
	('mail', 'retrying', '2027-01-02 17:14:46.922986+00'),
	('mail', 'parked', '2027-01-02 17:14:47.089136+00'),
	('book', 'parked', '2027-01-02 17:14:47.089694+00'),
	('book', 'behind-parked', '2027-01-02 17:14:47.141377+00'),
	('mail', 'behind-parked', '2027-01-02 17:14:47.15279+00'),
	('book', 'refused', '2027-01-02 17:14:47.345019+00'),
	('mail', 'refused', '2027-01-02 17:14:47.345212+00'),
	('mail', 'running', '2027-01-02 17:14:48.65805+00');
INSERT INTO pgmill.outbox (id, created_at, due_at, topic, headers, payload, progress) OVERRIDING SYSTEM VALUE VALUES
	(7, '2027-01-02 17:14:47.291034+00', NULL, 'upgrade.placed', '{"messageId": "refused", "aggregateId": "e"}', '\x00ff72656675736564', '{"audit": {"due": "2027-01-02T17:14:52.313799+00:00", "error": "audit is busy", "claims": 2, "failures": 1}, "default": {"done": true, "claims": 2}}'),
	(10, '2027-01-02 17:14:50.932717+00', NULL, 'upgrade.placed', '{"messageId": "unsent", "aggregateId": "a"}', '\x00ff756e73656e74', NULL),
	(11, '2027-01-02 17:14:50.932717+00', '2027-01-02 18:14:50+00', 'upgrade.placed', '{"messageId": "delayed", "aggregateId": "h", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:50Z"}', '\x00ff64656c61796564', NULL),
	(5, '2027-01-02 17:14:47.029826+00', NULL, 'upgrade.placed', '{"messageId": "parked", "aggregateId": "d"}', '\x00ff7061726b6564', '{"audit": {"due": "infinity", "error": "audit refuses it", "claims": 2, "parked": "2027-01-02T17:14:47.070431+00:00", "attempts": 1, "failures": 1, "confirmed": 3}, "default": {"done": true, "claims": 2}}'),
	(6, '2027-01-02 17:14:47.029826+00', NULL, 'upgrade.placed', '{"messageId": "behind-parked", "aggregateId": "d"}', '\x00ff626568696e642d7061726b6564', '{"audit": {"due": "2027-01-02T17:14:47.071107+00:00", "claims": 2}, "default": {"done": true, "claims": 2}}');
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
	(13, 'mail', 'refused'),
	(14, 'book', 'refused'),
	(15, 'audit', 'unrouted'),
	(16, 'audit', 'running'),
	(17, 'mail', 'running');
SELECT pg_catalog.setval('pgmill.outbox_id_seq', 11, true);
SELECT pg_catalog.setval('public.effects_n_seq', 17, true);
