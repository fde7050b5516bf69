SELECT pgmq.create('upgrade-shop');
CREATE INDEX "pgmill_dead_upgrade-shop" ON pgmq."a_upgrade-shop" (msg_id) WHERE headers ->> 'pgmill-reason' IS NOT NULL;
INSERT INTO pgmill.inbox (consumer, message_id, applied_at) VALUES
	('book', 'done', '2027-01-02 17:14:45.960167+00'),
	('mail', 'done', '2027-01-02 17:14:45.971525+00'),
	('mail', 'dead', '2027-01-02 17:14:46.399336+00'),
	('mail', 'retrying', '2027-01-02 17:14:46.809216+00'),
	('book', 'parked', '2027-01-02 17:14:47.071837+00'),
	('mail', 'parked', '2027-01-02 17:14:47.073151+00'),
	('book', 'behind-parked', '2027-01-02 17:14:47.105503+00'),
	('mail', 'behind-parked', '2027-01-02 17:14:47.107761+00'),
	('mail', 'refused', '2027-01-02 17:14:47.312303+00'),
	('book', 'refused', '2027-01-02 17:14:47.313275+00'),
	('mail', 'running', '2027-01-02 17:14:48.582734+00');
INSERT INTO pgmill.outbox (id, created_at, due_at, topic, headers, payload, progress) OVERRIDING SYSTEM VALUE VALUES
	(5, '2027-01-02 17:14:46.963837+00', NULL, 'upgrade.placed', '{"messageId": "parked", "aggregateId": "d"}', '\x00ff7061726b6564', '{"audit": {"due": "infinity", "error": "audit refuses it", "claims": 2, "parked": "2027-01-02T17:14:47.033791+00:00", "attempts": 1, "failures": 1, "confirmed": 3}, "default": {"done": true, "claims": 1}}'),
	(6, '2027-01-02 17:14:46.963837+00', NULL, 'upgrade.placed', '{"messageId": "behind-parked", "aggregateId": "d"}', '\x00ff626568696e642d7061726b6564', '{"audit": {"due": "2027-01-02T17:14:47.039054+00:00", "claims": 2}, "default": {"done": true, "claims": 1}}'),
	(7, '2027-01-02 17:14:47.2206+00', NULL, 'upgrade.placed', '{"messageId": "refused", "aggregateId": "e"}', '\x00ff72656675736564', '{"audit": {"due": "2027-01-02T17:14:52.366613+00:00", "error": "audit is busy", "claims": 2, "failures": 1}, "default": {"done": true, "claims": 1}}'),
	(10, '2027-01-02 17:14:50.866783+00', NULL, 'upgrade.placed', '{"messageId": "unsent", "aggregateId": "a"}', '\x00ff756e73656e74', NULL),
	(11, '2027-01-02 17:14:50.866783+00', '2027-01-02 18:14:50+00', 'upgrade.placed', '{"messageId": "delayed", "aggregateId": "h", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:50Z"}', '\x00ff64656c61796564', NULL);
INSERT INTO pgmq."a_upgrade-shop" (msg_id, read_ct, enqueued_at, archived_at, vt, message, headers) VALUES
	(1, 1, '2027-01-02 17:14:45.73847+00', '2027-01-02 17:14:46.026732+00', '2027-01-02 17:15:15.915709+00', '"AP9kb25l"', '{"messageId": "done", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(2, 1, '2027-01-02 17:14:46.132971+00', '2027-01-02 17:14:46.583736+00', '2027-01-02 17:15:16.327855+00', '"AP9kZWFk"', '{"messageId": "dead", "pgmill-id": "dead", "aggregateId": "b", "pgmill-topic": "upgrade.placed", "pgmill-reason": "no such order", "pgmill-settled": "1", "pgmill-attempts": "1", "pgmill-encoding": "base64"}'),
	(5, 1, '2027-01-02 17:14:47.004058+00', '2027-01-02 17:14:47.083956+00', '2027-01-02 17:15:17.055347+00', '"AP9wYXJrZWQ="', '{"messageId": "parked", "aggregateId": "d", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(6, 1, '2027-01-02 17:14:47.004058+00', '2027-01-02 17:14:47.137541+00', '2027-01-02 17:15:17.098541+00', '"AP9iZWhpbmQtcGFya2Vk"', '{"messageId": "behind-parked", "aggregateId": "d", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(7, 1, '2027-01-02 17:14:47.24709+00', '2027-01-02 17:14:47.355423+00', '2027-01-02 17:15:17.297302+00', '"AP9yZWZ1c2Vk"', '{"messageId": "refused", "aggregateId": "e", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(8, 1, '2027-01-02 17:14:47.392559+00', '2027-01-02 17:14:47.490846+00', '2027-01-02 17:15:17.438021+00', '"AP91bnJvdXRlZA=="', '{"messageId": "unrouted", "aggregateId": "u", "pgmill-topic": "upgrade.returned", "pgmill-encoding": "base64"}');
INSERT INTO pgmq."q_upgrade-shop" (msg_id, read_ct, enqueued_at, vt, message, headers) OVERRIDING SYSTEM VALUE VALUES
	(4, 0, '2027-01-02 17:14:46.702339+00', '2027-01-02 17:14:46.702339+00', '"AP9iZWhpbmQtcmV0cnlpbmc="', '{"messageId": "behind-retrying", "aggregateId": "c", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(3, 1, '2027-01-02 17:14:46.702339+00', '2027-01-02 18:03:55.967211+00', '"AP9yZXRyeWluZw=="', '{"messageId": "retrying", "aggregateId": "c", "pgmill-topic": "upgrade.placed", "pgmill-settled": "1", "pgmill-attempts": "1", "pgmill-encoding": "base64"}'),
	(9, 1, '2027-01-02 17:14:48.559494+00', '2027-01-02 17:15:18.572066+00', '"AP9ydW5uaW5n"', '{"messageId": "running", "aggregateId": "f", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(10, 0, '2027-01-02 17:14:50.855012+00', '2027-01-02 17:14:50.855012+00', '"AP93YWl0aW5n"', '{"messageId": "waiting", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(11, 0, '2027-01-02 17:14:50.855012+00', '2027-01-02 17:14:50.855012+00', '{"total": 12}', '{"messageId": "waiting-json", "aggregateId": "j", "contentType": "application/json", "pgmill-topic": "upgrade.placed"}'),
	(12, 0, '2027-01-02 17:14:50.855012+00', '2027-01-02 17:14:50.855012+00', '"AP9kb25l"', '{"messageId": "done", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(13, 0, '2027-01-02 17:14:50.862101+00', '2027-01-02 18:14:50+00', '"AP9kZWxheWVkLWluLXF1ZXVl"', '{"messageId": "delayed-in-queue", "aggregateId": "g", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:50Z"}');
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
SELECT pg_catalog.setval('pgmq."q_upgrade-shop_msg_id_seq"', 13, true);
SELECT pg_catalog.setval('public.effects_n_seq', 17, true);
