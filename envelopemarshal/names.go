package envelopemarshal

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// A name must serve as a pgmq routing key and, with its version after it, as an
// AMQP exchange. Both end at 255 characters.
const maxName = 240

var (
	validName     = regexp.MustCompile(`^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$`)
	versionSuffix = regexp.MustCompile(`^(.+)V([0-9]+)$`)
	afterWord     = regexp.MustCompile(`([a-z0-9])([A-Z])`)
	afterAcronym  = regexp.MustCompile(`([A-Z])([A-Z][a-z])`)
)

func checkName(name string) error {
	if len(name) > maxName || !validName.MatchString(name) {
		return fmt.Errorf("the name %.80q must be at most %d characters: words of ASCII letters, digits, _ and -, with dots between", name, maxName)
	}
	return nil
}

// derive returns the stable name and version of a module's type.
func derive(module, typeName string) (name string, version int, err error) {
	if strings.Contains(typeName, "[") {
		return "", 0, fmt.Errorf("the name of a generic type holds package paths; pin one with Contract")
	}
	version = 1
	if match := versionSuffix.FindStringSubmatch(typeName); match != nil {
		typeName = match[1]
		if version, err = strconv.Atoi(match[2]); err != nil || match[2][0] == '0' {
			return "", 0, fmt.Errorf("the suffix V%s is not a version; they run V1, V2 and so on", match[2])
		}
	}
	return kebab(module) + "." + kebab(typeName), version, nil
}

func kebab(s string) string {
	s = afterAcronym.ReplaceAllString(s, "$1-$2")
	return strings.ToLower(afterWord.ReplaceAllString(s, "$1-$2"))
}
