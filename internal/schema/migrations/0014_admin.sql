-- Kept intents are listed and returned in the order in which they were recorded.
create index intents_kept on {{schema}}.intents (seq, id) where kept_at is not null;
