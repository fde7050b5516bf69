package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
)

// Story is all that the database knows of one message.
type Story struct {
	MessageID string
	// Entries are where it is and has been, oldest first.
	Entries []Entry
	// Marks name the consumers that have applied it, oldest first.
	Marks []Mark
	// CausedBy is the id of the message whose handler published it, if one did.
	CausedBy string
	// Caused has an entry for each message that its own handlers published, oldest first.
	Caused []Entry
	// CutShort says that there was no time to search everything. The newest rows
	// of each table were searched first.
	CutShort bool
	// Errors has one for each table that could not be read.
	Errors []error
}

// Mark is the inbox's record that a consumer has applied a message.
type Mark struct {
	Schema, Consumer string
	// Services is empty for a mark that counts for all.
	Services []string
	At       time.Time
}

// storyEntries bounds a story.
const storyEntries = 1000

// Story finds a message everywhere. If nothing is known of it, the story is empty.
func (a *Admin) Story(ctx context.Context, messageID string) (Story, error) {
	if messageID == "" {
		return Story{}, failure.Config("messageID", "is empty")
	}
	set, err := a.open(ctx, Filter{})
	if err != nil {
		return Story{}, err
	}
	page, err := set.Related(ctx, messageID, storyEntries)
	if err != nil {
		return Story{}, err
	}
	story := Story{MessageID: messageID, CutShort: page.CutShort, Errors: page.Errors}
	slices.SortStableFunc(page.Entries, func(a, b Entry) int { return a.At.Compare(b.At) })
	for _, e := range page.Entries {
		if e.CausedBy != messageID || e.MessageID == messageID {
			story.Entries, story.CausedBy = append(story.Entries, e), cmp.Or(story.CausedBy, e.CausedBy)
		} else if i := slices.IndexFunc(story.Caused, func(c Entry) bool { return c.MessageID == e.MessageID }); i < 0 {
			story.Caused = append(story.Caused, e)
		} else if e.State != Done {
			story.Caused[i] = e // Where it is now says more than where it has been.
		}
	}
	story.Marks, err = entries.FromEach[Mark](ctx, set, &story.Errors, `select {{name}}, consumer, coalesce(services, '{}'), applied_at
		from {{schema}}.inbox where message_id = $1::text`, failure.Storable(messageID))
	slices.SortStableFunc(story.Marks, func(a, b Mark) int { return a.At.Compare(b.At) })
	return story, err
}
