package aside

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestMatcherChoosesTheRefsInAnyOrder(t *testing.T) {
	t.Parallel()
	isChosen := Selection{Refs: []string{"c", "a", "b"}}.Matcher()
	for ref, want := range map[string]bool{"a": true, "b": true, "c": true, "d": false, "": false} {
		assert.Equal(t, want, isChosen(ref), ref)
	}
	assert.False(t, Selection{}.Matcher()("a"))
	assert.True(t, Selection{All: true}.Matcher()("a"))
}
