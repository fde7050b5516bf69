package pgmill_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	goBlock = regexp.MustCompile("(?s)```go\n(.*?)```")
	link    = regexp.MustCompile(`\]\(([^)#:]+)(?:#[^)]*)?\)`)
	code    = regexp.MustCompile("(?s)```.*?```|`[^`]*`")
)

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

// Each Go block in the manual is an excerpt of a file that the tests compile.
func TestManualShowsRealCodeAndLinksToRealFiles(t *testing.T) {
	t.Parallel()
	var sources strings.Builder
	pages := map[string]string{}
	require.NoError(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if ext := filepath.Ext(path); err != nil || ext != ".go" && ext != ".md" {
			return err
		}
		text, err := os.ReadFile(path)
		if strings.HasSuffix(path, ".go") {
			sources.WriteString(squeeze(string(text)))
		} else {
			pages[path] = string(text)
		}
		return err
	}))

	require.Regexp(t, goBlock, pages["README.md"])
	for path, page := range pages {
		for _, block := range goBlock.FindAllStringSubmatch(page, -1) {
			assert.True(t, strings.Contains(sources.String(), squeeze(block[1])), "%s has code that is in no Go file:\n%s", path, block[1])
		}
		for _, target := range link.FindAllStringSubmatch(code.ReplaceAllString(page, ""), -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(path), target[1]))
			assert.NoError(t, err, "%s has a broken link", path)
		}
	}
}
