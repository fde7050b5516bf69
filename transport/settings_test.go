package transport

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheManualListsExactlyTheSettings(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../docs/config.md")
	require.NoError(t, err)
	var listed, defined []string
	for _, row := range regexp.MustCompile("(?m)^\\| `([\\w.]+)` \\|").FindAllStringSubmatch(string(manual), -1) {
		listed = append(listed, row[1])
	}
	for _, s := range new(Config).settings() {
		defined = append(defined, s.key)
	}
	assert.ElementsMatch(t, defined, listed, "list A is the code's, and list B docs/config.md's")
}

func TestNoTwoSettingsShareASpelling(t *testing.T) {
	t.Parallel()
	seen := map[string]string{}
	for _, s := range new(Config).settings() {
		assert.Empty(t, seen[fold(s.key)], s.key)
		assert.NotRegexp(t, foreignVariable, s.variable()[len(variablePrefix):])
		seen[fold(s.key)] = s.key
	}
}

func TestOnlyFunctionsAndPublishersAreLeftToCode(t *testing.T) {
	t.Parallel()
	var plain func(section reflect.Type) int
	plain = func(section reflect.Type) (n int) {
		for field := range section.Fields() {
			switch kind := field.Type.Kind(); {
			case kind == reflect.Struct:
				n += plain(field.Type)
			case kind != reflect.Func && kind != reflect.Interface && !slices.Contains([]string{"Destinations", "Neighbours", "Policies", "DB"}, field.Name):
				n++
			}
		}
		return n
	}
	assert.Len(t, new(Config).settings(), plain(reflect.TypeFor[Config]()), "a field has a type that cannot be loaded")
}
