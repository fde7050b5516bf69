package transport

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/pgmill/pgmill/internal/failure"
)

const maxFileBytes = 1 << 20

// Load reads a YAML or JSON file, or none if path is empty, and then the PGMILL_*
// variables. What code sets in the result has the last word.
//
// An unknown key or variable, or a value that cannot work, is an error that
// names the key and matches pgmill.ErrConfig.
func Load(path string) (Config, error) {
	if path == "" {
		return Parse(nil, os.Environ())
	}
	file, err := os.Open(path)
	if err != nil {
		return Config{}, fmt.Errorf("%w: %w", failure.ErrConfig, err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return Config{}, fmt.Errorf("%w: %w", failure.ErrConfig, err)
	}
	if len(bytes.TrimSpace(data)) == 0 {
		// More likely a failed deployment than a wish for every default.
		return Config{}, failure.Config(path, "is empty")
	}
	config, err := Parse(data, os.Environ())
	if err != nil {
		return Config{}, fmt.Errorf("load %s: %w", path, err)
	}
	return config, nil
}

// Parse is [Load] for a file's content, and variables in the form of os.Environ.
func Parse(data []byte, environ []string) (Config, error) {
	var config Config
	l := loader{settings: map[string]setting{}, sections: map[string]string{}}
	for _, s := range config.settings() {
		l.settings[fold(s.key)] = s
		for i, r := range s.key {
			if r == '.' {
				l.sections[fold(s.key[:i])] = s.key[:i]
			}
		}
	}
	if err := errors.Join(l.readFile(data), l.readVariables(environ)); err != nil {
		return Config{}, err
	}
	config.Transport = config.name()
	if err := config.Validate(); err != nil {
		return Config{}, err
	}
	return config, nil
}

// loader holds the settings and the sections' keys, by folded key.
type loader struct {
	settings map[string]setting
	sections map[string]string
}

func (l loader) readFile(data []byte) error {
	if len(data) > maxFileBytes {
		return failure.Config("file", "is larger than %d bytes", maxFileBytes)
	}
	if json.Valid(bytes.TrimPrefix(data, []byte("\uFEFF"))) {
		data = []byte(jsonSlashes.Replace(string(data)))
	}
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for read := false; ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return failure.Config("file", "is not valid YAML or JSON: %s", quotedInput.ReplaceAllString(strings.TrimPrefix(err.Error(), "yaml: "), "anchor"))
		}
		root := document.Content[0]
		if isNull(root) {
			continue
		}
		if read {
			return failure.Config("file", "line %d: a second document", root.Line)
		}
		if err := l.readSection("", root, map[string]bool{}); err != nil {
			return err
		}
		read = true
	}
}

// jsonSlashes removes the one escape of JSON's that the YAML parser lacks.
var jsonSlashes = strings.NewReplacer(`\\`, `\\`, `\/`, `/`)

// quotedInput matches the one place where the parser's errors repeat the input.
var quotedInput = regexp.MustCompile(`(?s)anchor '.*`)

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.Tag == "!!null" }

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// readSection reads the keys under prefix, which is empty or ends in a dot.
func (l loader) readSection(prefix string, section *yaml.Node, seen map[string]bool) error {
	if section.Kind != yaml.MappingNode {
		name := cmp.Or(strings.TrimSuffix(prefix, "."), "file")
		return failure.Config(name, `line %d: must hold keys, each written as "key: value"`, section.Line)
	}
	var errs []error
	for i := 0; i < len(section.Content) && len(errs) < maxErrors; i += 2 {
		name, value := section.Content[i], resolve(section.Content[i+1])
		key := prefix + printable(name.Value)
		folded := fold(key)
		s, isSetting := l.settings[folded]
		inner, isSection := l.sections[folded]
		var err error
		switch {
		case !isSetting && !isSection || folded == fold(prefix):
			err = failure.Config(key, "line %d: unknown key%s", name.Line, l.hint(folded, func(s setting) string { return s.key }))
		case seen[folded]:
			err = failure.Config(key, "line %d: is given twice", name.Line)
		case isNull(value):
		case isSection:
			seen[folded] = true
			err = l.readSection(inner+".", value, seen)
		default:
			seen[folded] = true
			if err = s.setNode(value); err != nil {
				err = failure.Config(s.key, "line %d: %v", name.Line, err)
			}
		}
		if err != nil {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// maxErrors keeps the report on a file that is no config at all readable.
const maxErrors = 10

func (s setting) setNode(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		return s.set(node.Value)
	}
	if s.value.Kind() != reflect.Slice {
		return errors.New("must be a single value")
	}
	if len(node.Content) == 0 {
		return nil
	}
	var items []string
	if node.Decode(&items) != nil || len(items) != len(node.Content) {
		return errors.New("must be a list of names")
	}
	return s.setList(items)
}

var plainKey = regexp.MustCompile(`^[\w.-]{1,80}$`)

// printable hides a key that may be a URL, as when the space after a colon is missing.
func printable(key string) string {
	if key = strings.TrimSpace(key); plainKey.MatchString(key) {
		return key
	}
	return "?"
}

func (l loader) readVariables(environ []string) error {
	var errs []error
	given := map[string]string{}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		key, ours := strings.CutPrefix(strings.ToUpper(name), variablePrefix)
		if !ours || strings.TrimSpace(value) == "" || foreignVariable.MatchString(key) {
			continue
		}
		folded := fold(key)
		s, known := l.settings[folded]
		switch {
		case !known:
			errs = append(errs, failure.Config(printable(name), "unknown variable%s", l.hint(folded, setting.variable)))
		case given[folded] != "" && given[folded] != name:
			errs = append(errs, failure.Config(printable(name), "sets %s, and so does %s", s.key, printable(given[folded])))
		default:
			given[folded] = name
			if err := s.set(value); err != nil {
				errs = append(errs, failure.Config(printable(name), "%s %v", s.key, err))
			}
		}
	}
	return errors.Join(errs...)
}

// foreignVariable matches what follows the prefix in variables that are no
// settings: those of the project's tests, and those that Kubernetes sets in every
// pod when there is a Service whose name starts with pgmill.
var foreignVariable = regexp.MustCompile(`^CACHE$|^TEST_|(^|_)(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT(_\d+_.+)?)$`)

// hint suggests the setting that shares the most of its two ends with a folded
// key, if that is nearly all of it.
func (l loader) hint(folded string, name func(setting) string) string {
	best, leastOff := "", 4
	for candidate, s := range l.settings {
		a, b := folded, candidate
		for a != "" && b != "" && a[0] == b[0] {
			a, b = a[1:], b[1:]
		}
		for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] {
			a, b = a[:len(a)-1], b[:len(b)-1]
		}
		if off := max(len(a), len(b)); off < leastOff || off == leastOff && name(s) < best {
			best, leastOff = name(s), off
		}
	}
	if best == "" {
		return ""
	}
	return "; did you mean " + best + "?"
}
