# cmake -DPAGE=folder -DSCRIPTS=a.js,b.js -DOUTPUT=file.cpp -P embed.cmake: the whole page as a C++ string.
file(READ ${PAGE}/report.html page)
file(READ ${PAGE}/report.css style)
string(REPLACE "," ";" scripts ${SCRIPTS})
foreach(name IN LISTS scripts)
  file(READ ${PAGE}/${name} part)
  string(APPEND script "${part}")
endforeach()
string(REPLACE "{{style}}" "${style}" page "${page}")
string(REPLACE "{{script}}" "${script}" page "${page}")
file(WRITE ${OUTPUT} "#include <string_view>
namespace firstdiff {
extern const std::string_view kPageTemplate;
const std::string_view kPageTemplate = R\"page(${page})page\";
}
")
