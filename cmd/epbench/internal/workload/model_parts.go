package workload

import (
	"regexp"
	"slices"
	"strconv"
)

// The names of nested objects in a config.json.
var (
	languageKey = regexp.MustCompile(`^(text|llm|lm|language|thinker)(_model|_decoder)?(_config|_cfg)?$`)
	sectionKey  = regexp.MustCompile(`^(moe|ffn|mlp|feed_forward|routers?|routing|gate|gating|experts?)(_|$)`)
	layersKey   = regexp.MustCompile(`^(per_)?(layer|block)s?(_configs?)?$`)
	// A model has no settings in these, although their keys may look like them.
	foreignKey = regexp.MustCompile(`quantiz|compress|generation|sampling|task_specific|auto_map|label2id|_plan$`)
	// These parts serve the language model, so a MoE in one of them is the last choice.
	auxiliaryKey = regexp.MustCompile(`vision|visual|image|video|audio|speech|talker|encoder|projector|connector|draft|mtp`)
)

// setting is a key of a config.json and its value.
type setting struct {
	key, path string
	value     any
	inSection bool // it is in an object such as ffn_config or moe_args
	ofLayer   bool // it is in the object of one layer
}

// part is one model in a config.json: the whole, or a language model, a vision tower or the like within it.
type part struct {
	path     string // with a dot at the end, unless it is empty
	parent   *part
	children []*part
	language *part // the child that is, or holds, the language model
	settings []setting
}

func newPart(path string, object map[string]any, parent *part) *part {
	p := &part{path: path, parent: parent}
	p.add(object, setting{path: path})
	return p
}

// add takes in an object that lies at a place within the part.
func (p *part) add(object map[string]any, place setting) {
	for _, key := range sortedKeys(object) {
		s := place
		s.key, s.path, s.value = key, place.path+key, object[key]
		if byModality, _ := s.value.(map[string]any); isNumeric(p, setting{value: byModality["text"]}) {
			s.value = byModality["text"]
		}
		nested := objectsIn(s)
		if len(nested) == 0 {
			p.settings = append(p.settings, s)
		}
		for _, inner := range nested {
			object, _ := inner.value.(map[string]any)
			inner.inSection = inner.inSection || sectionKey.MatchString(key) && !auxiliaryKey.MatchString(key)
			inner.ofLayer = inner.ofLayer || layersKey.MatchString(key)
			switch {
			case foreignKey.MatchString(key):
			case inner.inSection || inner.ofLayer:
				p.add(object, inner)
			default:
				child := newPart(inner.path, object, p)
				p.children = append(p.children, child)
				if languageKey.MatchString(key) && (p.language == nil || key == "text_config") {
					p.language = child
				}
			}
		}
	}
}

// objectsIn returns a setting's object, or those in its list, each with the path of its keys.
func objectsIn(s setting) (objects []setting) {
	if _, ok := s.value.(map[string]any); ok {
		s.path += "."
		return []setting{s}
	}
	items, _ := s.value.([]any)
	for i, item := range items {
		if _, ok := item.(map[string]any); ok {
			one := s
			one.path, one.value = s.path+"."+strconv.Itoa(i)+".", item
			objects = append(objects, one)
		}
	}
	return objects
}

// lineage returns the language model within p, or else p, and then the parts around it, from which it inherits.
func (p *part) lineage() (parts []*part) {
	for p.language != nil {
		p = p.language
	}
	for ; p != nil; p = p.parent {
		parts = append(parts, p)
	}
	return parts
}

// descendants returns the parts within p, the auxiliary ones last.
func (p *part) descendants() []*part {
	var primary, auxiliary []*part
	for queue := slices.Clone(p.children); len(queue) > 0; queue = queue[1:] {
		if next := queue[0]; auxiliaryKey.MatchString(next.path) {
			auxiliary = append(auxiliary, next)
		} else {
			primary = append(primary, next)
		}
		queue = append(queue, queue[0].children...)
	}
	return append(primary, auxiliary...)
}

// find returns the settings whose keys match.
func (p *part) find(key *regexp.Regexp) []setting {
	return slices.DeleteFunc(slices.Clone(p.settings), func(s setting) bool { return !key.MatchString(s.key) })
}

// value returns what one of the part's own keys holds, or nil.
func (p *part) value(key string) any {
	if i := slices.IndexFunc(p.settings, func(s setting) bool { return s.path == p.path+key }); i >= 0 {
		return p.settings[i].value
	}
	return nil
}
